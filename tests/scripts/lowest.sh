#!/usr/bin/env bash
# lowest.sh BIN [PYTHON]: makes the environment build/lowest, with the lowest version of each
# dependency that pyproject.toml allows, and builds the sdist in dist/ with those. BIN holds uv, and
# the Python that is used unless another is given.
set -euo pipefail
bin=$1 folder=$PWD/build/lowest
rm -rf "$folder"
"$bin/uv" venv --quiet --python "${2:-$bin/python}" "$folder"

# The extra [ray] is left out, since Ray needs newer versions of other packages than aioze does. So
# are the tools that only build or check the code.
"$bin/python" - >"$folder/wanted.txt" <<'END'
import tomllib

with open("pyproject.toml", "rb") as file:
    settings = tomllib.load(file)
extras = settings["project"]["optional-dependencies"]
wanted = settings["build-system"]["requires"] + settings["project"]["dependencies"]
wanted += [each for extra in ("cpu", "examples", "service", "test") for each in extras[extra]]
unused = "aioze", "auditwheel", "basedpyright", "mypy", "patchelf", "ruff", "types-"
print(*(each for each in wanted if not each.startswith(unused)), sep="\n")
END
install=("$bin/uv" pip install --quiet --python "$folder/bin/python")
"${install[@]}" --resolution lowest-direct --requirements "$folder/wanted.txt"

mkdir "$folder/source"
tar -xf dist/*.tar.gz -C "$folder/source" --strip-components 1
"${install[@]}" --no-build-isolation --no-deps "$folder/source"
