#!/usr/bin/env bash
# Installs Pannier outside the checkout as docs/install.md says, and runs the main job from an empty store.
#
#   packaging/check-install.sh pip|uv wheel|git [FOLDER]
#
# llama.cpp is compiled afresh, unless FOLDER holds a llama-cpp-python wheel to use. `git` installs the last commit.
set -euo pipefail

usage() { echo "usage: $0 pip|uv wheel|git [FOLDER with a llama-cpp-python wheel]" >&2; exit 2; }
[[ ${1:-} =~ ^(pip|uv)$ && ${2:-} =~ ^(wheel|git)$ ]] || usage

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [[ -n ${3:-} ]]; then
    flags=(--find-links "$(cd "$3" && pwd)")
elif [[ $1 == pip ]]; then
    flags=(--no-cache-dir)
else
    flags=(--no-cache)
fi

cd "$scratch"
if [[ $2 == wheel ]]; then
    uv build --quiet --wheel --out-dir dist "$checkout"
    package=$(echo "$scratch"/dist/pannier-*.whl)
else
    package=git+file://$checkout
fi

eval "$(grep '^export SKBUILD_' "$checkout/docs/install.md")"
if [[ $1 == pip ]]; then
    python3 -m venv venv
    venv/bin/pip install --quiet "${flags[@]}" "$package"
    pannier=$scratch/venv/bin/pannier
else
    UV_TOOL_DIR=$scratch/tools UV_TOOL_BIN_DIR=$scratch/bin \
        uv tool install --quiet --compile-bytecode "${flags[@]}" "$package"
    pannier=$scratch/bin/pannier
fi
echo "Installed in $SECONDS s."

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export OLLAMA_HOST=127.0.0.1:$port OLLAMA_MODELS=$scratch/models PANNIER_CACHE=$scratch/cache

"$pannier" doctor | tee doctor.txt
grep -q 'Backends.*RPC' doctor.txt || { echo "The build lacks the RPC backend." >&2; exit 1; }
"$pannier" run hf.co/HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" </dev/null | tee answer.txt
grep -qiE 'blue|light|sky' answer.txt || { echo "The answer is not about the sky." >&2; exit 1; }
echo "Pannier works when installed with $1 from $2."
