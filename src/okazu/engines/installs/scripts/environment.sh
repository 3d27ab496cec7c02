#!/bin/sh
# Install the engine whose pins are named $2 into $1, with the version $3 of uv.
set -eu
target=$1 pins=$2 work=$(mktemp -d)
cd "$(dirname "$0")"

python3 -m venv "$work/tools"
"$work/tools/bin/pip" install -q --no-cache-dir "uv==$3"
python3 -m venv --without-pip "$target"
install() {
    "$work/tools/bin/uv" pip install --no-cache --compile-bytecode -p "$target" -c "$pins.txt" "$@"
}

if [ "$pins" = vllm-cuda ]; then
    # CUDA itself comes as wheels. Triton compiles against Python.h at run time, so GCC stays.
    apt-get update -q
    apt-get install -qy --no-install-recommends g++
    # Python's own images have the header. Debian and Ubuntu keep it in a package.
    header=$(python3 -c 'import sysconfig; print(sysconfig.get_config_var("INCLUDEPY"))')/Python.h
    [ -f "$header" ] || apt-get install -qy --no-install-recommends python3-dev
    [ -f "$header" ] || { echo "vLLM needs $header. Add it to the base image." >&2; exit 1; }
    apt-get clean
    install --overrides cuda-overrides.txt -r "$pins.in"
else
    # Where PyTorch's own index is out of reach, the next line takes the larger, usual build.
    install --torch-backend cpu torch || true
    install --overrides cpu-overrides.txt -r "$pins.in"
fi
rm -rf "$work" /var/lib/apt/lists/*
