#!/usr/bin/env bash
# installs.sh BIN: installs aioze from dist/ and from the last commit, each into a new environment
# outside the checkout, and runs the photo pipeline there. The wheel's environment also runs the
# tutorial and both services. BIN holds uv and Python, whose PyTorch is borrowed.
set -euo pipefail
bin=$1 root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

wheels=("$root"/dist/*manylinux*.whl) sdists=("$root"/dist/*.tar.gz)
origins=("file://${wheels[0]}" "file://${sdists[0]}")
if [ -e .git ] || [ -n "${CI:-}" ]; then origins+=("git+file://$root@$(git rev-parse HEAD)"); fi

tar -xf "${sdists[0]}" -C "$scratch" --strip-components 1 --wildcards '*/examples' '*/docs'
export AIOZE_CACHE_DIR=$scratch/kernels

# uv links the files from its cache, so the CPU's runtime is neither fetched nor copied again.
install_extras() { "$bin/uv" pip install --quiet --python env "aioze[$1] @ ${origin// /%20}"; }
try_out() { env/bin/python "$root/tests/installed.py" "$scratch" "$1"; }

try_tutorial_and_services() {
    "$bin/uv" pip install --quiet --python env fastapi uvicorn # as the tutorial says
    try_out tutorial
    install_extras service
    try_out search
    # The borrowed folder comes last on the path, and only now, since it could hide a missing extra.
    local find_torch='import importlib.util as u; print(u.find_spec("torch").origin)' torch
    if torch=$("$bin/python" -c "$find_torch" 2>/dev/null); then
        install_extras classify
        echo "${torch%/torch/*}" >"$(echo env/lib/*/site-packages)/borrowed.pth"
        try_out classify
    else
        echo "the classification service needs PyTorch (make torch)"
        test -z "${CI:-}"
    fi
}

for origin in "${origins[@]}"; do
    echo "installing from $origin"
    cd "$(mktemp -d -p "$scratch")"
    "$bin/uv" venv --quiet --python "$bin/python" env
    install_extras cpu,examples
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
    if [[ $origin = *.whl ]]; then try_tutorial_and_services; fi
    rm -rf env
done
