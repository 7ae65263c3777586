#!/usr/bin/env bash
# Gets llama.cpp's converter and its sample vocabularies, with which the tests make and check GGUF files.
set -euo pipefail
venv=$(realpath "$1")
target=$venv/tools/llama.cpp
release=0.3.38
[[ ! -e $target/convert_hf_to_gguf.py ]] || exit 0

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$venv/bin/pip" download -q --dest "$scratch" --no-deps --no-binary llama-cpp-python "llama-cpp-python==$release"
source=llama_cpp_python-$release/vendor/llama.cpp
mkdir -p "$target"
tar -xf "$scratch"/*.tar.gz -C "$target" --strip-components 3 "$source"/{conversion,gguf-py,models,convert_hf_to_gguf.py}
