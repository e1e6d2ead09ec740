#!/usr/bin/env bash
# memchecked.sh PYTHON JOBS FILES...: runs test files on an NVIDIA GPU, each under a
# compute-sanitizer of its own and JOBS at a time, and fails on any report.
set -euo pipefail
export python=$1 out=$PWD/build/memcheck AIOZE_DEVICE=cuda
jobs=$2
shift 2
rm -rf "$out"
mkdir -p "$out"

# checked LOG ARGUMENTS...: runs Python under the sanitizer. The reasons for its options:
# - It follows no child process, because the tests' children would hang as CUDA starts.
# - The tests ask for the impossible, so refused calls are expected.
# - A host backtrace keeps Python's frames alive, and the buffers in them.
checked() {
    local log=$out/$1.log
    shift
    compute-sanitizer --target-processes application-only --report-api-errors no \
        --show-backtrace device --require-cuda-init no --launch-timeout 0 --error-exitcode 1 \
        --port $((49152 + 10 * ${slot:-0})) --log-file "$log" "$python" "$@"
}

# The sanitizer learns no exit status from a process that never starts CUDA.
run_file() {
    checked "$(basename "$1" .py)" -c '
import sys, aioze, pytest
aioze.devices("cuda")
sys.exit(pytest.main(["-q", "-p", "no:hypothesispytest", sys.argv[1]]))' "$1"
}

# First prove that the sanitizer works here: it must report this write past a buffer's end.
checked overrun -c '
import aioze
with aioze.blocking.open_device() as device:
    source = "kernel void overrun(global int *x) { x[1 << 21] = 1; }"
    device.launch(device.compile(source)["overrun"], 1, device.empty(1 << 21, "i4"))
' >/dev/null 2>&1 && status=0 || status=$?
if [ $status = 0 ] || ! grep -q 'Invalid __global__ write' "$out/overrun.log"; then
    cat "$out/overrun.log"
    echo "compute-sanitizer missed a write past the end of a buffer"
    exit 1
fi

export -f checked run_file
status=0
printf '%s\n' "$@" | xargs -P "$jobs" --process-slot-var slot -I {} bash -c 'run_file "$1"' - {} ||
    status=$?
if grep -L 'ERROR SUMMARY: 0 errors' "$out"/test_*.log | xargs -r tail -v -n 100 | grep .; then
    exit 1
fi
exit $status
