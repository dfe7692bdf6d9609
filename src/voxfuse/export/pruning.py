"""Leaves out of the kernel headers every definition that a file's routines do not use."""

import re
from collections import Counter
from collections.abc import Iterator

from voxfuse.runtime.headers import INCLUDE, with_headers

_WORD = re.compile(r"\w+")
_COMMENT = re.compile(r"//.*")
_NAME = re.compile(
    r"^(?:#define (\w+)|struct (\w+)|using (\w+) =|VF_(?:OPERATION|UNARY|BINARY)\((\w+)"
    r"|(?:VF_DEVICE|VF_CONSTEXPR) [^(]*?(\w+)\()",
    re.MULTILINE,
)
_WIDTHS = re.compile(r"(#define VF_EACH_WIDTH\(X\))[\s\\X()\d]+\)")


def _definitions(text: str) -> Iterator[str]:
    """Cuts the text after each line that ends something at the top level. A comment stays with what follows it."""
    pending, depth = "", 0
    for line in text.splitlines(keepends=True):
        pending += line
        code = _COMMENT.sub("", re.sub(r'"[^"]*"', "", line)).strip()
        if not code.startswith("namespace") and "// namespace" not in line:
            depth += code.count("{") - code.count("}")
        goes_on = line.startswith("//") or code.startswith("template") or code.endswith(("\\", ","))
        if depth == 0 and not goes_on:
            yield pending
            pending = ""


def _words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(_COMMENT.sub("", text)))


def with_used_headers(source: str) -> str:
    """Returns the source with the used parts of its headers at the top, outside any #ifdef that included them."""
    body = INCLUDE.sub("", source)
    headers = with_headers("".join(match[0] for match in INCLUDE.finditer(source)))
    widths = set(re.findall(r"wgmma 64x(\d+)", body))
    headers = _WIDTHS.sub(lambda match: " ".join([match[1], *(f"X({width})" for width in sorted(widths))]), headers)
    # The preprocessor builds these names from pieces, so no search for words would find their uses.
    pasted = " ".join(f"VF_COLUMNS_{width} VF_COMMA_VF_NAMES VF_COMMA_VF_VALUES" for width in widths)

    named = [
        (text, match and match[match.lastindex or 0])
        for text in _definitions(headers)
        for match in [_NAME.search(text)]
    ]
    reached = set(_words(body + pasted + "".join(text for text, name in named if not name)))
    while more := {word for text, name in named if name in reached for word in _words(text)} - reached:
        reached |= more
    kept = "".join(text for text, name in named if not name or name in reached)
    return re.sub(r"\n{3,}", "\n\n", kept + body)
