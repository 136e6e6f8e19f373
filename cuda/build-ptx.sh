#!/usr/bin/env bash
# Compiles kernels/*.cu into ptx/, or into the folder given. It needs g++ 12 or older, and CUDA 12.0.76's
# nvcc on the PATH: a newer one writes PTX that older drivers refuse.
set -euo pipefail
output=$(realpath "${1:-$(dirname "$0")/ptx}")
cd "$(dirname "$0")/kernels"

nvcc --version | grep -q 'V12\.0\.76$' || { echo "this needs nvcc 12.0.76; docs/cuda.md says where to get it" >&2; exit 1; }
mkdir -p "$output"
for source in *.cu; do
    case $source in
        tensor_cores.cu) flags=-arch=compute_80 ;;
        # This keeps the functions that no kernel calls.
        functions.cu) flags="-arch=compute_50 -rdc=true" ;;
        *) flags=-arch=compute_50 ;;
    esac
    echo "$flags -o '$output/${source%.cu}.ptx' $source"
done | xargs -L 1 -P "$(nproc)" nvcc -ptx -std=c++17 -fmad=false -Werror all-warnings
