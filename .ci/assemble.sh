#!/usr/bin/env bash
# Assembles the PTX files named on stdin for the oldest card that is supported and for two recent ones.
# Arguments go to ptxas.
set -euo pipefail
while read -r file; do
    for arch in sm_50 sm_80 sm_90; do
        [[ $arch = sm_50 && $file = *_tensor_* ]] || echo "-arch=$arch $file"
    done
done | xargs -L 1 -P "$(nproc)" target/cuda-12.0/bin/ptxas "$@" -o /dev/null
