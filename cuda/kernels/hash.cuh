// The hashes behind random numbers, bit for bit as the CPU has them.
#pragma once

#include "common.cuh"

// The `count`th number of the SplitMix64 sequence that starts at `seed`.
INLINE u64 mix(u64 seed, u64 count) {
    u64 z = seed + (count + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

INLINE u32 scramble(u32 x) {
    x = (x ^ (x >> 16)) * 0x7feb352d;
    x = (x ^ (x >> 15)) * 0x846ca68b;
    return x ^ (x >> 16);
}
