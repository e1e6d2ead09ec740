#!/usr/bin/env bash
# Usage: fetch_intel.sh FOLDER
# Unpacks Debian unstable's packages for Intel GPUs, each into FOLDER/packages/NAME. It installs
# nothing and needs no root. A later run downloads only the packages that have changed.
set -euo pipefail
mkdir -p "$1"/{lists/partial,cache/archives/partial,packages}
cd "$1"

mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
if [ -z "$mirror" ]; then
    echo "apt knows no mirror of Debian: run apt-get update, or set DEBIAN_MIRROR" >&2
    exit 1
fi
keys=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb [signed-by=$keys] $mirror unstable main" >sources.list
: >status
apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$PWD/lists" -o "Dir::State::Status=$PWD/status" -o "Dir::Cache=$PWD/cache"
    -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update

# With an empty status file, a simulated installation names every dependency, the C library too.
wanted=(libze1 libze-intel-gpu1 libigc2 libigdfcl2 intel-ocloc)
plan=$("${apt[@]}" --simulate --no-install-recommends install "${wanted[@]}")
sed -n 's/^Inst \([^ ]*\) (\([^ ]*\) .*/\1 \2/p' <<<"$plan" | while read -r name version; do
    echo "$name $version"
    [ "$(cat "packages/$name/version" 2>/dev/null)" = "$version" ] && continue
    rm -rf "packages/$name" ./*.deb
    "${apt[@]}" download "$name"
    dpkg-deb --extract "$name"_*.deb "packages/$name"
    rm ./*.deb
    echo "$version" >"packages/$name/version"
done
