"""Compiled code on disk. An entry ends with its own digest and appears by rename, so none is trusted half written."""

import os
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path

_DIGEST_BYTES = sha256().digest_size


@cache
def _temporary_folder(unwritable: Path) -> "tempfile.TemporaryDirectory[str]":
    warnings.warn(
        f"voxfuse cannot write to {unwritable}, so each process will compile its kernels again. "
        "Set VOXFUSE_CACHE_DIR to a folder that it can write to.",
        stacklevel=2,
    )
    return tempfile.TemporaryDirectory(prefix="voxfuse-")


def _is_whole(entry: Path) -> bool:
    content = entry.read_bytes() if os.access(entry, os.R_OK) else b""
    return sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _publish(entry: Path, content: bytes) -> Path:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=entry.parent, suffix=".partial", delete=False) as partial:
        partial.write(content + sha256(content).digest())
    return Path(partial.name).replace(entry)


def cached_file(key: tuple[str, ...], suffix: str, build: Callable[[], bytes]) -> Path:
    """The file that holds build()'s ELF image. Loaders ignore the digest behind it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "voxfuse"
    folder = Path(os.environ.get("VOXFUSE_CACHE_DIR") or default).expanduser()
    entry = folder / (sha256("\0".join(key).encode()).hexdigest()[:32] + suffix)
    if _is_whole(entry):
        return entry
    content = build()
    try:
        return _publish(entry, content)
    except OSError:
        return _publish(Path(_temporary_folder(folder).name) / entry.name, content)
