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
    # CUDA itself comes as wheels. Triton compiles its launchers at run time, so GCC stays.
    apt-get update -q
    apt-get install -qy --no-install-recommends g++
    apt-get clean
    install -r "$pins.in"
else
    # Where PyTorch's own index is out of reach, the next line takes the larger, usual build.
    install --torch-backend cpu torch || true
    install --overrides cpu-overrides.txt -r "$pins.in"
fi
rm -rf "$work" /var/lib/apt/lists/*
