"""The disk cache of compiled programs.

An entry is a SHA-256 of its payload, then the payload. It appears by an atomic rename, so processes
need no locks, and one that fails its checksum is simply built again.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._log import logger

_INCLUDE = re.compile(r'^\s*#\s*include\b\s*(?:["<]([^">\n]+)[">])?', re.MULTILINE)


def _directory() -> Path:
    if chosen := os.environ.get("AIOZE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "aioze")


def _included_files(source: str, options: Sequence[str]) -> dict[str, str] | None:
    """A digest of every file that the source might include; None if that cannot be told."""
    if any(option.startswith(("-i", "--include", "--pre-include")) for option in options):
        return None
    folders = [Path.cwd(), *(Path(each[2:]) for each in options if each.startswith("-I"))]
    digests: dict[str, str] = {}
    unread = [(source, Path.cwd())]
    while unread:
        text, beside = unread.pop()
        for name in _INCLUDE.findall(text):
            if not name:  # It comes from a macro.
                return None
            for path in ((folder / name).resolve() for folder in (beside, *folders)):
                if str(path) not in digests and path.is_file():
                    content = path.read_bytes()
                    digests[str(path)] = hashlib.sha256(content).hexdigest()
                    unread.append((content.decode("utf-8-sig", "replace"), path.parent))
    return digests


def key_for(compiler: str, source: str, options: Sequence[str]) -> str | None:
    """The name of a build's entry, or None if the build must not be cached."""
    try:
        included = _included_files(source, options)
    except OSError:
        return None
    if included is None:
        return None
    return hashlib.sha256(json.dumps([compiler, source, options, included]).encode()).hexdigest()


def fetch(key: str) -> bytes | None:
    try:
        with (_directory() / key).open("rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():  # Entries are code that we run.
                return None
            digest, payload = file.read(32), file.read()
    except (OSError, RuntimeError):
        return None
    return payload if hashlib.sha256(payload).digest() == digest else None


def store(key: str, payload: bytes) -> None:
    try:
        directory = _directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=directory, suffix=".part")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(hashlib.sha256(payload).digest() + payload)
            Path(name).replace(directory / key)
        finally:
            Path(name).unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # RuntimeError: there is no home directory
        logger().info("cannot write to the kernel cache: %s", error)
