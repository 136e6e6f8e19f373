// A thread's share of a recurrent kernel, which it multiplies by a new vector at every step.
#pragma once
#include "common.cuh"

// Weights are loaded and multiplied this many at a time, so that their latencies overlap.
constexpr u32 GROUP = 16;

// The first weights stay in registers, and the rest are read again through the cache. `load(n)` gives the nth quad of
// weights, or zeros past their end. The quads of the vector that they meet are APART.
template <u32 APART> struct HeldWeights {
    static constexpr u32 QUADS = GROUP / 4, HELD_GROUPS = 4;
    float4 held[HELD_GROUPS][QUADS];

    template <class Load> INLINE explicit HeldWeights(Load load) {
#pragma unroll
        for (u32 group = 0; group < HELD_GROUPS; group++) load_group(held[group], load, group);
    }

    // The dot product over `groups`, with these weights if they `are_held`, and otherwise with all from `load`.
    template <class Load> INLINE float dot(bool are_held, Load load, const float* vector, u32 groups) const {
        float4 sums = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
#pragma unroll
        for (u32 group = 0; group < HELD_GROUPS; group++) {
            if (are_held && group < groups) add_group(sums, held[group], vector, group);
        }
#pragma unroll 1
        for (u32 group = are_held ? HELD_GROUPS : 0; group < groups; group++) {
            float4 weights[QUADS];
            load_group(weights, load, group);
            add_group(sums, weights, vector, group);
        }
        return (sums.x + sums.y) + (sums.z + sums.w);
    }

    template <class Load> static INLINE void load_group(float4 (&to)[QUADS], Load load, u32 group) {
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) to[quad] = load(group * QUADS + quad);
    }

    static INLINE void add_group(float4& sums, const float4 (&weights)[QUADS], const float* vector, u32 group) {
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) {
            const float4 w = weights[quad], x = reinterpret_cast<const float4*>(vector)[(group * QUADS + quad) * APART];
            sums = make_float4(fmaf(x.x, w.x, sums.x), fmaf(x.y, w.y, sums.y), fmaf(x.z, w.z, sums.z),
                               fmaf(x.w, w.w, sums.w));
        }
    }
};
