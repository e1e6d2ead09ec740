#!/usr/bin/env bash
# installs.sh BIN: installs aioze from dist/ and from the last commit, each into a new environment
# outside the checkout, and runs the photo pipeline there. BIN holds uv and Python.
set -euo pipefail
bin=$1 root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

wheels=("$root"/dist/*manylinux*.whl) sdists=("$root"/dist/*.tar.gz)
origins=("file://${wheels[0]}" "file://${sdists[0]}")
if [ -e .git ] || [ -n "${CI:-}" ]; then origins+=("git+file://$root@$(git rev-parse HEAD)"); fi

tar -xf "${sdists[0]}" -C "$scratch" --strip-components 1 --wildcards '*/examples/photo_*'
export AIOZE_CACHE_DIR=$scratch/kernels
for origin in "${origins[@]}"; do
    echo "installing from $origin"
    cd "$(mktemp -d -p "$scratch")"
    "$bin/uv" venv --quiet --python "$bin/python" env
    # uv links the files from its cache, so the CPU's runtime is neither fetched nor copied again.
    "$bin/uv" pip install --quiet --python env "aioze[cpu,examples] @ ${origin// /%20}"
    env/bin/python "$scratch/examples/photo_pipeline.py" --no-compare 2>log || { cat log; exit 1; }
    [ "$(ls edges | wc -l)" = 14 ]
    env/bin/aioze info >/dev/null
    env/bin/python - <<'END'
import ctypes, pathlib, sys
import aioze._commands.launch as hot
from aioze._discovery.drivers import bundled_path

assert hot.__file__.startswith(sys.prefix) and hot.__file__.endswith(".so"), hot.__file__
assert pathlib.Path(hot.__file__).parents[1].joinpath("py.typed").exists()
ctypes.CDLL(bundled_path("cuda")).zeInit
END
    rm -rf env
done
