"""Reads the kernel headers that ship with the package."""

import re
from functools import cache, lru_cache
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "kernels"
INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@cache
def _read(header: Path) -> str:
    return header.read_text(encoding="utf-8").replace("#pragma once\n", "")


@lru_cache(1024)
def with_headers(source: str) -> str:
    """Returns the source with each header in place, once. Compilers then need no paths, and the text is a cache key."""
    seen: set[Path] = set()

    def expand(text: str, folder: Path) -> str:
        def include(match: re.Match[str]) -> str:
            header = (folder / match[1]).resolve()
            if header in seen:
                return ""
            seen.add(header)
            return expand(_read(header), header.parent) + "\n"

        return INCLUDE.sub(include, text)

    return expand(source, KERNELS)
