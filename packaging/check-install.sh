#!/usr/bin/env bash
# Installs Pannier outside the checkout as docs/install.md says, and runs the main job with no engine and no model.
#
#   PANNIER_ENGINE_MIRROR=URL packaging/check-install.sh pip|uv wheel|git
#
# The engine comes from the mirror; it is built if the mirror lacks it. With an empty URL it comes from GitHub.
# `git` installs the last commit.
set -euo pipefail

[[ ${1:-} =~ ^(pip|uv)$ && ${2:-} =~ ^(wheel|git)$ && -n ${PANNIER_ENGINE_MIRROR+set} ]] ||
    { echo "usage: PANNIER_ENGINE_MIRROR=URL $0 pip|uv wheel|git" >&2; exit 2; }

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PANNIER_ENGINE PYTHONPATH

cd "$scratch"
if [[ $2 == wheel ]]; then
    uv build --quiet --wheel --out-dir dist "$checkout"
    package=$(echo "$scratch"/dist/pannier-*.whl)
else
    package=git+file://$checkout
fi

if [[ $1 == pip ]]; then
    python3 -m venv venv
    SECONDS=0
    CC=false CXX=false venv/bin/pip install --quiet --no-cache-dir "$package"
    pannier=$scratch/venv/bin/pannier
else
    SECONDS=0
    CC=false CXX=false UV_TOOL_DIR=$scratch/tools UV_TOOL_BIN_DIR=$scratch/bin \
        uv tool install --quiet --compile-bytecode --no-cache "$package"
    pannier=$scratch/bin/pannier
fi
echo "Installed in $SECONDS s, with no compiler."

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export OLLAMA_HOST=127.0.0.1:$port OLLAMA_MODELS=$scratch/models PANNIER_CACHE=$scratch/cache PANNIER_DATA=$scratch/data
export PANNIER_STATE=$scratch/state

"$pannier" run hf.co/HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" </dev/null | tee answer.txt
grep -qiE 'blue|light|sky' answer.txt || { echo "The answer is not about the sky." >&2; exit 1; }
"$pannier" doctor | tee doctor.txt
grep -q 'Backends.*RPC' doctor.txt || { echo "The engine lacks the RPC backend." >&2; exit 1; }
echo "Pannier works when installed with $1 from $2."
