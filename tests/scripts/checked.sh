#!/usr/bin/env bash
# checked.sh PYTEST...: runs the tests behind the loader in $AIOZE_TEST_LOADER with its checkers on.
# The checkers only print what they find, so this script searches their output.
set -euo pipefail
scripts=$PWD/tests/scripts out=$PWD/build/loader
rm -rf "$out"
mkdir -p "$out"
${CC:-cc} -shared -fPIC -O1 -Wall -Wextra -Werror -o "$out/libze_loader.so.1" \
    -DLOADER="\"$AIOZE_TEST_LOADER/libze_loader.so.1\"" "$scripts/one_at_a_time.c" -ldl -lpthread

export LD_LIBRARY_PATH=$out:$AIOZE_TEST_LOADER PYTHONPATH=$scripts${PYTHONPATH:+:$PYTHONPATH}
export ZE_ENABLE_HANDLE_LIFETIME=1 ZEL_ENABLE_{BASIC_LEAK,EVENTS,CERTIFICATION,PERFORMANCE}_CHECKER=1
export ZEL_ENABLE_LOADER_LOGGING=1 ZEL_LOADER_LOG_DIR=$out
status=0
"$@" -p checkers --capture=sys 2>"$out/stderr" || status=$?

# Only one piece of the performance checker's advice counts here. It also advises to let the driver
# choose a copy's engine, which aioze does itself, and to make lists in-order, which timed lists must
# not be. test_driver_lists.py checks that the untimed lists are in-order.
if grep -E 'LEAK|^Warning:|Synchronous command queue' "$out/stderr" "$out"/*.log; then
    status=1
elif ! grep -q 'zeContextCreate = [1-9]' "$out/stderr"; then
    echo 'the leak checker saw no call'
    status=1
fi
[ $status = 0 ] || tail -n 100 "$out/stderr"
exit $status
