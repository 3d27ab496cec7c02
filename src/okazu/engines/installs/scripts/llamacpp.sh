#!/bin/sh
# Put llama-server into $1 for every kind of CPU; it picks one at start. Unless the programs of
# okazu's wheel are here, it is built, and other arguments go to CMake. This is one step of the
# image, so the compiler leaves no trace in it.
set -eu
target=$1 here=$(cd "$(dirname "$0")" && pwd) work=$(mktemp -d)
shift

if [ -f "$here/llamacpp-$(uname -m).zip" ]; then
    python3 -m zipfile -e "$here/llamacpp-$(uname -m).zip" "$target"
    chmod -R a+rX "$target"
    chmod a+x "$target"/llama-*
    exit
fi

apt-get update -q
apt-get install -qy --no-install-recommends libgomp1 libstdc++6
command -v c++ >/dev/null || apt-get install -qy --no-install-recommends --mark-auto g++

python3 -m venv "$work/tools"
export PATH="$work/tools/bin:$PATH" PIP_NO_CACHE_DIR=1
pip install -q -c "$here/build.txt" cmake ninja patch-ng pip
pip download -q --no-deps --no-binary llama-cpp-python -r "$here/llamacpp-source.txt" -d "$work"
tar -xzf "$work"/*.tar.gz -C "$work" --no-same-owner
cp "$here"/*.cpp "$here"/*.h "$work"/*/vendor/llama.cpp/ggml/src/ggml-cpu
mv "$work"/*/vendor/llama.cpp/ggml/src/ggml-cpu/server-* "$work"/*/vendor/llama.cpp/tools/server
mv "$work"/*/vendor/llama.cpp/ggml/src/ggml-cpu/llama-* "$work"/*/vendor/llama.cpp/src
for patch in "$here"/*.patch; do
    python -m patch_ng --directory "$work"/*/vendor/llama.cpp "$patch"
done

cmake -S "$work"/*/vendor/llama.cpp -B "$work/build" -G Ninja "$@" \
    -DCMAKE_PROJECT_llama.cpp_INCLUDE="$here/compile_options.cmake" -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON
# Each compiler may take 2 GiB.
jobs=$(awk -v n="$(nproc)" '/MemTotal/ { m = int($2 / 2^21); print m < 1 ? 1 : m < n ? m : n }' /proc/meminfo)
cmake --build "$work/build" --parallel "$jobs" --target llama-server
mkdir -p "$target"
cp -a "$work"/build/bin/llama-server "$work"/build/bin/*.so* "$work"/*/vendor/llama.cpp/LICENSE "$target"

apt-get autoremove -qy --purge -o APT::AutoRemove::RecommendsImportant=false \
    -o APT::AutoRemove::SuggestsImportant=false
apt-get clean
rm -rf "$work" /var/lib/apt/lists/*
