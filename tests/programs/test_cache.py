"""The kernel cache: private, bounded, and never the reason for a failed or a stale build."""

import errno
import os
import resource
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from subprocess import CompletedProcess

import pytest

from aioze._programs import cache, compilers

pytestmark = pytest.mark.once

A, B, C, D = (letter * 64 for letter in "abcd")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOZE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("AIOZE_CACHE_LIMIT", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def test_only_the_users_own_plain_files_are_read(folder, monkeypatch):
    before = os.umask(0)
    try:
        cache.store(A, b"code")
    finally:
        os.umask(before)
    assert [each.stat().st_mode & 0o777 for each in (folder, folder / A)] == [0o700, 0o600]
    assert cache.fetch(A) == b"code"
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert cache.fetch(A) is None
    shutil.copy(folder / A, folder / B)  # One entry's content, under the name of another.
    os.mkfifo(folder / C)
    (folder / D).mkdir()
    (folder / A).chmod(0o622)
    assert [cache.fetch(key) for key in (A, B, C, D)] == [None] * 4
    for key in (A, B, C, D):
        cache.store(key, b"new")
    assert [cache.fetch(key) for key in (A, B, C, D)] == [b"new", b"new", b"new", None]


def test_the_entries_used_longest_ago_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("AIOZE_CACHE_LIMIT", str(3 * 4096))
    for key in (A, B, C):
        cache.store(key, b"code")
    for name in ("notes.txt", f"{A}.old.part", f"{A}.new.part"):
        (folder / name).write_bytes(bytes(20_000))
    for age, name in enumerate(["notes.txt", f"{A}.old.part", A, B, C]):
        os.utime(folder / name, (age, age))
    cache.fetch(A)
    cache.store(D, b"code")
    assert names(folder) == [A, f"{A}.new.part", C, D, "notes.txt"]
    cache.store(B, bytes(3 * 4096))
    assert cache.fetch(B) is None and cache.fetch(C) == b"code"


def test_a_limit_of_zero_turns_it_off_and_nonsense_is_refused(folder, monkeypatch):
    cache.store(A, b"code")
    monkeypatch.setenv("AIOZE_CACHE_LIMIT", "0")
    cache.store(B, b"code")
    assert cache.fetch(A) is None and names(folder) == [A]
    monkeypatch.setenv("AIOZE_CACHE_LIMIT", "plenty")
    with pytest.raises(ValueError, match="AIOZE_CACHE_LIMIT is a number of bytes"):
        cache.fetch(A)


def test_a_full_disk_leaves_nothing_half_written(folder):
    cache.store(A, b"code")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, before[1]))
    try:
        cache.store(B, bytes(1 << 24))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert names(folder) == [A]


@pytest.mark.asyncio
async def test_builds_need_no_writable_folder(device, folder, monkeypatch):
    """Root may write anywhere, so a read-only file system is imitated."""

    def refuse(*args, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    await device.compile("kernel void old() {}")
    (entry,) = folder.iterdir()
    for module, name in [(os, "mkdir"), (os, "utime"), (tempfile, "mkstemp")]:
        monkeypatch.setattr(module, name, refuse)
    assert cache.fetch(entry.name)
    entry.write_bytes(entry.read_bytes()[:100])
    assert list(await device.compile("kernel void old() {}")) == ["old"]
    assert entry.stat().st_size == 100


def test_writers_that_evict_each_other_never_mix_entries(folder, monkeypatch):
    monkeypatch.setenv("AIOZE_CACHE_LIMIT", str(2 * 4096))

    def work(start):
        for key in ([A, B, C, D] * 10)[start:]:
            cache.store(key, key.encode() * 60)
            assert cache.fetch(key) in (key.encode() * 60, None)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    cache.store(A, b"code")
    assert len(names(folder)) <= 2 and A in names(folder)


@pytest.mark.parametrize(
    "source",
    [
        '// first\r#include "h.h"\r',
        '/* a */ # /* b */ include /* c\n */ "h.h"',
        "#inc\\\r\nlude<h.h>",
        '%:include_next "h.h"',
        '#import "h.h"',
        '#\finclude "h.h"',
        '??=inc??/\nlude "h.h"',
        '#if __has_include("h.h")\n#endif',
        'char quote = \'"\'; char *text = "/*";\n#include "h.h"\n// */',
        '#include "link.h"',
    ],
)
def test_the_key_follows_every_spelling_of_an_include(source, tmp_path):
    for name in ("with space", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/real.h").write_text('#include "deeper/../h.h"')
    (tmp_path / "with space/deeper").mkdir()
    (tmp_path / "with space/link.h").symlink_to(tmp_path / "elsewhere/real.h")
    keys = [cache.key_for("compiler", source, ["-Iwith space"])]
    for text in ("one", "two", "one"):
        (tmp_path / "with space/h.h").write_text(text)
        keys.append(cache.key_for("compiler", source, ["-Iwith space"]))
    assert None not in keys and len(set(keys)) == 3 and keys[1] == keys[3]


def test_includes_that_cannot_be_told_are_not_cached():
    assert cache.key_for("compiler", "#include HEADER", []) is None
    for option in ("-include", "-isystem/a", "--pre-include=a.h", "@flags", '-I"quoted"'):
        assert cache.key_for("compiler", "", [option]) is None
    assert cache.key_for("compiler", "// #include what you need", []) is not None


@pytest.mark.asyncio
async def test_a_folder_that_is_named_among_other_flags_is_followed(device, tmp_path):
    (tmp_path / "headers").mkdir()
    for name in ("old", "new"):
        (tmp_path / "headers/h.h").write_text(f"kernel void {name}_one() {{}}")
        module = await device.compile('#include "h.h"', options=["-w -I headers"])
        assert list(module) == [f"{name}_one"]


def test_the_key_covers_options_compiler_and_device(tmp_path, monkeypatch):
    runs = []

    def run(*args, **options):
        runs.append(args)
        return CompletedProcess(args, 0, b"code", b"")

    def is_built(compiler, *options):
        runs.clear()
        assert compiler.compile("source", list(options)) == b"code"
        return bool(runs)

    monkeypatch.setattr(compilers.subprocess, "run", run)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    first = compilers.Compiler("nvrtc", (f"{tmp_path}/by-path.so", "by-name.so"), "90", "")
    assert is_built(first) and not is_built(first)
    assert is_built(first, "-DX") and is_built(replace(first, target="80"))
    for name in ("by-path.so", "by-name.so"):
        for release in ("old", "newer"):
            (tmp_path / name).write_text(release)
            assert is_built(first) and not is_built(first)
