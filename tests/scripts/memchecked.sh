#!/usr/bin/env bash
# memchecked.sh PYTHON TESTS...: runs the tests on an NVIDIA GPU under compute-sanitizer, and fails
# on a report from any process.
set -euo pipefail
python=$1
shift
mkdir -p build
log=$PWD/build/memcheck.log
export AIOZE_DEVICE=cuda

# The tests ask for the impossible, so refused calls are expected. Without a connection to spare, a
# new process waits for ever. A host backtrace keeps Python's frames, and the buffers in them.
checked() {
    compute-sanitizer --target-processes all --max-connections 64 --report-api-errors no \
        --show-backtrace device --log-file "$log" "$python" "$@"
}

checked -c '
from aioze import blocking
with blocking.open_device() as device:
    source = "kernel void overrun(global int *x) { x[1 << 21] = 1; }"
    device.launch(device.compile(source)["overrun"], 1, device.empty(1 << 21, "i4"))
' >/dev/null 2>&1 || true
if ! grep -q 'Invalid __global__ write' "$log"; then
    cat "$log"
    echo "compute-sanitizer missed a write past the end of a buffer"
    exit 1
fi

status=0
checked -m pytest -m 'not faulting' "$@" || status=$?
cat "$log"
grep -q 'ERROR SUMMARY: 0 errors' "$log"
exit $status
