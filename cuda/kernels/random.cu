// Random numbers from a keyed hash of each element's position, bit for bit as the CPU makes them.
#include "hash.cuh"
#include "math.cuh"

enum Distribution : u32 { UNIFORM, NORMAL, INTEGERS };

constexpr u32 DRAWS_PER_THREAD = 4;

struct RandomArgs {
    // A stream's state and the place for its next one, or both null.
    const u64* draws;
    u32* next_draws;
    void* output;
    // The output has the numbers of `len` positions from `start`. Unless that is zero, they are all below 2^32.
    u64 seed, start, len;
    u32 distribution;
    // A float is `offset + scale * x`. A uniform one is at most `limit`. A normal one's `x` is from the
    // middle `share` of the bell, and within `limit` of zero.
    float offset, scale, limit, share;
    u32 lowest_integer, integers;
};

KERNEL(random_numbers, THREADS, 4, RandomArgs) {
    // A block's positions never cross a multiple of 2^32, so they share a key.
    const u64 first = u64(blockIdx.x) * DRAWS_PER_THREAD * THREADS + threadIdx.x;
    const u64 seed = mix(a.seed, a.draws ? *a.draws : 0), key = mix(seed, first >> 32);
    if (a.draws && first < 2) a.next_draws[first] = u32(*a.draws >> (32 * first)) + 1;
#pragma unroll
    for (u32 i = 0; i < DRAWS_PER_THREAD; i++) {
        const u64 at = first + i * THREADS, position = a.start + at;
        if (at >= a.len) return;
        if (a.distribution == INTEGERS) {
            static_cast<u32*>(a.output)[at] = a.lowest_integer + u32(__umul64hi(mix(seed, position), a.integers));
            continue;
        }
        const float unit = float(scramble(scramble(u32(position) + u32(key)) ^ u32(key >> 32)) >> 8) * 0x1p-24f;
        float& to = static_cast<float*>(a.output)[at];
        if (a.distribution == UNIFORM) {
            to = fminf(unit * a.scale + a.offset, a.limit);
        } else {
            const float x = normal_quantile((unit * 2.0f - (1.0f - 0x1p-24f)) * a.share);
            to = fmaf(at_most(at_least(x, -a.limit), a.limit), a.scale, a.offset);
        }
    }
}
