#!/usr/bin/env bash
# sanitized.sh SANITIZERS PYTHON TESTS...: builds a copy of aioze with -fsanitize=SANITIZERS, runs
# the tests on it, and fails on a report from any process.
set -euo pipefail
sanitizers=$1 python=$2
shift 2
cc=${CC:-cc} scripts=$PWD/tests/scripts out=$PWD/build/${sanitizers%,*}

runtime=$($cc -print-file-name="lib${sanitizers:0:1}san.so")
if [ ! -e "$runtime" ]; then
    echo "$cc has no $runtime"
    exec test -z "${CI:-}"
fi
rm -rf "$out"/report.*
AIOZE_SANITIZE=$sanitizers "$python" setup.py --quiet build --build-base "$out" --build-lib "$out/lib"

# The tests ask for impossible sizes. Python frees little at exit, and LLVM swaps the signal stack.
# NVIDIA's driver maps memory into the gap between AddressSanitizer's shadows.
common=log_path=$out/report:allocator_may_return_null=1
export ASAN_OPTIONS=$common:detect_leaks=0:use_sigaltstack=0:protect_shadow_gap=0
export UBSAN_OPTIONS=log_path=$out/report:print_stacktrace=1
export TSAN_OPTIONS=$common:suppressions=$scripts/races.txt
export TBB_ENABLE_SANITIZERS=1 # Else the CPU's runtime loads libraries with RTLD_DEEPBIND.

# The current folder comes first on the path of "python -c", so the checkout must not be it.
# Older ThreadSanitizers cannot cope with the wide address randomization of newer kernels.
cd "$out/lib"
status=0
setarch -R env PYTHONPATH="$PWD" LD_PRELOAD="$runtime:$($cc -print-file-name=libstdc++.so)" \
    "$python" -m pytest -q --capture=sys -m 'not unsanitized' "$@" || status=$?
if compgen -G "$out/report.*" >/dev/null; then
    cat "$out"/report.*
    exit 1
fi
exit $status
