"""The disk cache of compilers' output.

An entry is a file that is named by its key. It holds a SHA-256 of the key and the payload, then the
payload. It appears by an atomic rename, so processes need no locks, and one that fails its checksum
is simply built again. Its modification time is that of its last use.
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
_DISK_BLOCK = 4096  # Every file takes a whole number of these, and at least one.
_DIGEST_SIZE = 32
_ABANDONED_SECONDS = 3600  # A half-written entry of this age can have no writer any more.
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(?P<unfinished>\.\w+\.part)?")

# These also match C's other spellings: `??/` for a backslash, and `%:` or `??=` for `#`.
_SPLICE = re.compile(r"(?:\\|\?\?/)[ \t]*\n")
_COMMENT_OR_STRING = re.compile(r'("(?:\\.|[^"\\\n])*"?)|//.*|/\*(?s:.*?)(?:\*/|\Z)')
_INCLUDE = re.compile(
    r"(?:(?:#|%:|\?\?=)[ \t\f\v]*(?:include|include_next|import|embed)\b"
    r"|__has_(?:include|include_next|embed)[ \t\f\v]*\()"
    r'[ \t]*(?:["<]([^"<>\n]+)[">])?'
)
_OPTIONS_THAT_READ_FILES = ("-i", "--include", "--pre-include", "@")


def _directory() -> Path:
    if chosen := _environment.path("AIOZE_CACHE_DIR"):
        return Path(chosen)
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "aioze"


def _limit() -> int:
    return _environment.nbytes("AIOZE_CACHE_LIMIT", _DEFAULT_LIMIT)


def included_names(text: str) -> list[str]:
    """Return the names that the text may include. A name that comes from a macro is empty."""
    text = _SPLICE.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    uncommented = _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", text)
    # A quote in a character literal or a raw string can make code look like a comment, so the text
    # is also searched with its comments in.
    return [*_INCLUDE.findall(uncommented), *filter(None, _INCLUDE.findall(text))]


def included_files(source: str, options: Sequence[str]) -> dict[str, str] | None:
    """Return the text of each file that the source might include, or None if that is unknown."""
    try:
        return _read_included(source, options)
    except (OSError, ValueError, RuntimeError):  # RuntimeError: a loop of links
        return None


def _read_included(source: str, options: Sequence[str]) -> dict[str, str] | None:
    if any(option.startswith(_OPTIONS_THAT_READ_FILES) for option in options):
        return None
    folders = [Path(), *(Path(option[2:]) for option in options if option.startswith("-I"))]
    if any(re.search(r"""["'\\]""", str(folder)) for folder in folders):
        return None  # No two compilers unquote alike.
    texts: dict[str, str] = {}
    unread = [(source, Path())]
    while unread:
        text, beside = unread.pop()
        for name in dict.fromkeys(included_names(text)):
            if not name:
                return None
            for candidate in (folder / name for folder in (beside, *folders)):
                # A header that is a link finds its own includes beside the link.
                path = candidate.parent.resolve() / candidate.name
                if str(path) not in texts and path.is_file():
                    content = path.read_bytes()
                    texts[str(path)] = content.decode("latin-1")  # This loses no byte.
                    unread.append((content.decode("utf-8-sig", "replace"), path.parent))
    return texts


def key_of(*facts: object) -> str:
    """Return the key of an entry that depends on these facts, which must be fit for JSON."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def key_for(compiler: str, source: str, options: Sequence[str]) -> str | None:
    """Return the key of a build's entry, or None if the build must not be cached."""
    included = included_files(source, options)
    return None if included is None else key_of(compiler, source, options, included)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    """Whether it is a regular file that only this user can write. An entry is code that we run."""
    is_protected = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return is_protected and stat.S_ISREG(status.st_mode)


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def fetch(key: str) -> bytes | None:
    """Return an entry's payload, or None if it is missing, damaged or not private."""
    limit = _limit()
    try:
        with open(_directory() / key, "rb", opener=_open_without_waiting) as file:
            status = os.fstat(file.fileno())
            if not _is_private(status) or status.st_size > limit:
                return None
            digest, payload = file.read(_DIGEST_SIZE), file.read()
            with suppress(OSError):  # The cache may be read-only.
                os.utime(file.fileno())
    except (OSError, RuntimeError):
        return None
    return payload if _checksum(key, payload) == digest else None


def _footprint(size: int) -> int:
    return max(size + -size % _DISK_BLOCK, _DISK_BLOCK)


def _shrink(directory: Path, room: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit in `room` bytes.

    The folder may hold other files too, and those stay.
    """
    entries = []
    for entry in list(os.scandir(directory)):
        with suppress(OSError):  # Another process has removed it.
            if not (match := _ENTRY_NAME.fullmatch(entry.name)):
                continue
            status = entry.stat(follow_symlinks=False)
            if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
                continue
            if not match["unfinished"]:
                entries.append((status.st_mtime_ns, _footprint(status.st_size), entry.path))
            elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                Path(entry.path).unlink()
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            Path(path).unlink(missing_ok=True)


def store(key: str, payload: bytes) -> None:
    """Write an entry, if it fits the limit. A cache that cannot be written is no error."""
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
