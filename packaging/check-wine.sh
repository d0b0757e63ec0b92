#!/usr/bin/env bash
# Runs the smoke tests with a Windows Python under wine. See "Checking a system" in docs/platforms.md.
#
#   packaging/check-wine.sh FOLDER [PYTEST ARGUMENTS]
#
# FOLDER holds either llama.cpp's DLLs or its source, which is then cross-compiled. Set-up is kept for the next run.
set -euo pipefail

[[ -d ${1:-} ]] || { echo "usage: $0 FOLDER with llama.cpp's source or DLLs [PYTEST ARGUMENTS]" >&2; exit 2; }
for tool in wine wineserver x86_64-w64-mingw32-g++-posix cmake micromamba uv unshare ip; do
    command -v "$tool" >/dev/null || { echo "$tool is missing; docs/platforms.md lists what to install." >&2; exit 1; }
done

checkout=$(cd "$(dirname "$0")/.." && pwd)
engine=$(cd "$1" && pwd)
shift
work=${XDG_CACHE_HOME:-$HOME/.cache}/pannier-wine
mingw=x86_64-w64-mingw32
python=3.14
mkdir -p "$work/home"

# Runs a script with nothing of the caller's environment, and with no network but loopback.
isolated() {
    local script=$1
    shift
    env -i PATH="$PATH" HOME="$work/home" LANG=C.UTF-8 WINEPREFIX="$work/prefix" WINEDEBUG=-all \
        WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b" WINEPATH="Z:$work/python;Z:$work/python/Library/bin" \
        PYTHONPATH="Z:$checkout/src" PYTHONPYCACHEPREFIX="Z:$work/bytecode" PANNIER_ENGINE="Z:$engine" \
        unshare --map-root-user --net bash -euc "ip link set lo up; trap 'wineserver -k || true' EXIT; $script" - "$@"
}

if [[ -f $engine/CMakeLists.txt ]]; then
    # mingw-w64 10 lacks a structure that ggml's C uses from Windows 8 on.
    cmake -S "$engine" -B "$work/build" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Windows \
        -DCMAKE_SYSTEM_PROCESSOR=AMD64 -DCMAKE_C_COMPILER=$mingw-gcc-posix -DCMAKE_CXX_COMPILER=$mingw-g++-posix \
        -DCMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601 -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF \
        -DGGML_{AVX,AVX2,FMA,F16C,RPC}=ON -DLLAMA_BUILD_MTMD=ON -DLLAMA_BUILD_{COMMON,TOOLS,APP,TESTS,EXAMPLES}=OFF
    cmake --build "$work/build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
    engine=$work/build/bin
    for library in libstdc++-6 libgcc_s_seh-1 libgomp-1 libwinpthread-1; do
        cp --update "$($mingw-g++-posix -print-file-name=$library.dll)" "$engine"
    done
fi

if [[ ! -f $work/ready-$python ]]; then
    rm -rf "$work"/{python,prefix,venv}
    micromamba create --yes --quiet --prefix "$work/python" --platform win-64 --channel conda-forge python=$python
    # Wine 8 aborts in CopyFile2 and in queries of WMI. The standard library does without them where there are none.
    printf 'import _winapi, sys\ndel _winapi.CopyFile2\nsys.modules["_wmi"] = None\n' >"$work/python/Lib/sitecustomize.py"
    # Extensions in Rust need a function that wine 8 has only under its older name.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$work/random.def"
    $mingw-gcc-posix -shared -o "$work/python/bcryptprimitives.dll" "$work/random.def"
    # shellcheck disable=SC2016
    isolated 'wine winecfg -v win10; wine "$1/python/python.exe" -m venv --without-pip "Z:$1/venv"; wineserver -w' "$work" </dev/null 2>&1 | cat
    touch "$work/ready-$python"
fi

uv pip install --quiet --python-platform windows --python-version $python --only-binary :all: \
    --target "$work/venv/Lib/site-packages" --requirements "$checkout/pyproject.toml" pytest pytest-timeout pytest-xdist

cd "$checkout"
# Wine gives Python no usable standard streams unless they are pipes.
# shellcheck disable=SC2016
: | isolated 'wine "$@"' "$work/venv/Scripts/python.exe" -m pytest -p no:cacheprovider packaging/smoke -n0 --service "$@" 2>&1 | cat
