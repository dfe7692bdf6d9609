"""Keeps compiled code and plans on disk.

An entry ends with its own digest and appears by a rename, so none is trusted half written, and any may be deleted.
"""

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


def _entry(key: tuple[str, ...], suffix: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "voxfuse"
    folder = Path(os.environ.get("VOXFUSE_CACHE_DIR") or default).expanduser()
    return folder / (sha256("\0".join(key).encode()).hexdigest()[:32] + suffix)


def _content(entry: Path) -> bytes | None:
    """Returns None if the entry is missing, unreadable or cut short."""
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return content if sha256(content).digest() == digest else None


def _publish(entry: Path, content: bytes) -> Path:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=entry.parent, suffix=".partial", delete=False) as partial:
        partial.write(content + sha256(content).digest())
    try:
        return Path(partial.name).replace(entry)
    except PermissionError:
        # Windows does not replace a file that another process has open. That process has then just stored the entry.
        Path(partial.name).unlink()
        if _content(entry) is None:
            raise
        return entry


def _store(entry: Path, content: bytes) -> Path:
    try:
        return _publish(entry, content)
    except OSError:
        return _publish(Path(_temporary_folder(entry.parent).name) / entry.name, content)


def cached_file(key: tuple[str, ...], suffix: str, build: Callable[[], bytes]) -> Path:
    """Returns a file that starts with what `build` returns. A loader of ELF images ignores the digest behind that."""
    entry = _entry(key, suffix)
    return _store(entry, build()) if _content(entry) is None else entry


def stored_bytes(key: tuple[str, ...], suffix: str) -> bytes | None:
    """Returns the content of an entry, if the cache has it whole."""
    return _content(_entry(key, suffix))


def cached_bytes(key: tuple[str, ...], suffix: str, build: Callable[[], bytes]) -> bytes:
    """Returns what `build` returns, and calls it only if the cache has no whole entry for the key."""
    entry = _entry(key, suffix)
    if (content := _content(entry)) is None:
        _store(entry, content := build())
    return content
