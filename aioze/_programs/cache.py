"""The disk cache of compiled programs.

An entry is a SHA-256 of its name and payload, then the payload. It appears by an atomic rename, so
processes need no locks, and one that fails its checksum is simply built again. Its modification
time is that of its last use.
"""

import hashlib
import json
import os
import re
import stat
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .. import _environment
from .._log import logger

_DEFAULT_LIMIT = 256 << 20
_BLOCK = 4096  # What even the smallest file takes.
_ABANDONED = 3600  # Seconds after which a half-written entry can have no writer.
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+\.part)?")

_SPLICE = re.compile(r"(?:\\|\?\?/)[ \t]*\n")
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*"?)|//.*|/\*(?s:.*?)(?:\*/|\Z)')
_INCLUDE = re.compile(
    r"(?:(?:#|%:|\?\?=)[ \t\f\v]*(?:include|include_next|import|embed)\b"
    r"|__has_(?:include|include_next|embed)[ \t\f\v]*\()"
    r'[ \t]*(?:["<]([^"<>\n]+)[">])?'
)
_NAMES_FILES = ("-i", "--include", "--pre-include", "@")


def _directory() -> Path:
    if chosen := _environment.path("AIOZE_CACHE_DIR"):
        return Path(chosen)
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "aioze"


def _limit() -> int:
    return _environment.nbytes("AIOZE_CACHE_LIMIT", _DEFAULT_LIMIT)


def included_names(text: str) -> list[str]:
    """What the text may include. A name that comes from a macro is empty."""
    text = _SPLICE.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    bare = _COMMENT.sub(lambda match: match[1] or " ", text)
    # A quote in a character or a raw string can mislead that, so the text is read as it is too.
    return [*_INCLUDE.findall(bare), *filter(None, _INCLUDE.findall(text))]


def included_files(source: str, options: Sequence[str]) -> dict[str, str] | None:
    """The text of every file that the source might include; None if that cannot be told."""
    try:
        return _read_included(source, options)
    except (OSError, ValueError, RuntimeError):  # RuntimeError: a loop of links
        return None


def _read_included(source: str, options: Sequence[str]) -> dict[str, str] | None:
    if any(option.startswith(_NAMES_FILES) for option in options):
        return None
    folders = [Path(), *(Path(each[2:]) for each in options if each.startswith("-I"))]
    if any(re.search(r"""["'\\]""", str(folder)) for folder in folders):
        return None  # No two compilers unquote alike.
    texts: dict[str, str] = {}
    unread = [(source, Path())]
    while unread:
        text, beside = unread.pop()
        for name in dict.fromkeys(included_names(text)):
            if not name:
                return None
            for place in (folder / name for folder in (beside, *folders)):
                # A header that is a link finds its own includes beside the link.
                path = place.parent.resolve() / place.name
                if str(path) not in texts and path.is_file():
                    content = path.read_bytes()
                    texts[str(path)] = content.decode("latin-1")  # This loses no byte.
                    unread.append((content.decode("utf-8-sig", "replace"), path.parent))
    return texts


def name_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def key_for(compiler: str, source: str, options: Sequence[str]) -> str | None:
    """The name of a build's entry, or None if the build must not be cached."""
    included = included_files(source, options)
    return None if included is None else name_of(compiler, source, options, included)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    """Entries are code that we run."""
    mine = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return mine and stat.S_ISREG(status.st_mode)


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def fetch(key: str) -> bytes | None:
    limit = _limit()
    try:
        with open(_directory() / key, "rb", opener=_open_without_waiting) as file:
            status = os.fstat(file.fileno())
            if not _is_private(status) or status.st_size > limit:
                return None
            digest, payload = file.read(32), file.read()
            with suppress(OSError):  # The cache may be read-only.
                os.utime(file.fileno())
    except (OSError, RuntimeError):
        return None
    return payload if _checksum(key, payload) == digest else None


def _footprint(size: int) -> int:
    return max(size + -size % _BLOCK, _BLOCK)


def _shrink(directory: Path, room: int) -> None:
    """Remove the entries that were used longest ago. The folder may hold other files too."""
    entries = []
    for entry in list(os.scandir(directory)):
        with suppress(OSError):  # Another process has removed it.
            if not (match := _OURS.fullmatch(entry.name)):
                continue
            status = entry.stat(follow_symlinks=False)
            if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
                continue
            if not match[1]:
                entries.append((status.st_mtime_ns, _footprint(status.st_size), entry.path))
            elif status.st_mtime < time.time() - _ABANDONED:
                Path(entry.path).unlink()
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            Path(path).unlink(missing_ok=True)


def store(key: str, payload: bytes) -> None:
    content = _checksum(key, payload) + payload
    if (room := _limit() - _footprint(len(content))) < 0:
        return
    try:
        directory = _directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _shrink(directory, room)
        descriptor, name = tempfile.mkstemp(".part", f"{key}.", directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            Path(name).replace(directory / key)
        finally:
            Path(name).unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # RuntimeError: there is no home directory
        logger().info("cannot write to the kernel cache: %s", error)
