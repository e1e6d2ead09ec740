"""Fuzzes one of the parsers in targets.py with atheris. Other arguments are libFuzzer's.

    python tests/fuzz/run.py ptx_text -max_total_time=60 [a folder of further seeds]

For coverage and AddressSanitizer in `spirv_in_c`, set these too:

    AIOZE_FUZZ_CC="clang -O1 -fsanitize=address,fuzzer-no-link" ASAN_OPTIONS=detect_leaks=0
    LD_PRELOAD="$(python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so"

With no arguments it needs no atheris, and gives every target a fixed set of damaged seeds.
"""

import random
import sys
import tempfile
from pathlib import Path

PARSERS = "spirv ptx elf saved cache signature link_faults"


def damaged(seed, count):
    """Yield copies of the seed that are cut, shortened, lengthened or changed in one place."""
    chance = random.Random(0)
    for _ in range(count):
        data = bytearray(seed)
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        match chance.randrange(4):
            case 0:
                del data[at - at % 4 :]
            case 1:
                del data[at : at + 4]
            case 2:
                data[at:at] = data[other : other + 8]
            case 3:
                data[at] = chance.choice(b"\x00\x01\x7f\xff09[{")
        yield bytes(data)


def exercise():
    """Print how many damaged seeds each target refuses."""
    from targets import TARGETS

    for name, (run, seed) in TARGETS.items():
        assert run(seed()), f"{name} refuses its seed"
        print(name, sum(not run(data) for data in damaged(seed(), 500)))


def fuzz(name, *arguments):
    import atheris

    modules = [f"aioze._programs.{each}" for each in PARSERS.split()] + ["aioze._discovery"]
    with atheris.instrument_imports(include=modules):
        from targets import TARGETS, scratch
    run, seed = TARGETS[name]
    corpus = tempfile.mkdtemp(dir=scratch.name)
    Path(corpus, "seed").write_bytes(seed())
    run(seed())
    atheris.Setup([sys.argv[0], corpus, "-timeout=10", *arguments], lambda data: run(data) and None)
    atheris.Fuzz()


if __name__ == "__main__":
    if sys.argv[1:]:
        fuzz(*sys.argv[1:])
    else:
        exercise()
