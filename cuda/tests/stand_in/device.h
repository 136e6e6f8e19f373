// The part of CUDA C++ that the kernels use, and kernels/hardware.cuh, for the host's compiler.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "stand_in.h"

#define KERNEL(name, threads, blocks, ...)                                                                      \
    static void name(const __VA_ARGS__&);                                                                       \
    static const Kernel entry_##name(#name, [](const void* a) { name(*static_cast<const __VA_ARGS__*>(a)); },   \
                                     sizeof(__VA_ARGS__));                                                      \
    static void name(const __VA_ARGS__& a)
#define INLINE inline
#define __host__
#define __device__
#define __shared__ static
#define __syncthreads() wait_for_block(__LINE__)

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

template <class T> T* shared_at(unsigned offset) { return reinterpret_cast<T*>(dynamic_shared + offset); }
template <class T> T __ldg(const T* from) { return *from; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
inline int __double2int_rz(double x) { return x != x ? INT32_MIN : x >= INT32_MAX ? INT32_MAX : x <= INT32_MIN ? INT32_MIN : int(x); }
inline int __float2int_rz(float x) { return x != x ? 0 : __double2int_rz(x); }
inline float widen_half(unsigned short bits) { return _cvtsh_ss(bits); }
inline unsigned short narrow_to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

template <class T> T atomicCAS(T* at, T expected, T value) {
    const T old = *at;
    if (old == expected) *at = value;
    return old;
}

template <class T> void atomicMax(T* at, T value) { *at = *at < value ? value : *at; }

inline unsigned block_again() { return blockIdx.x; }

inline void run_epilogue(unsigned position, unsigned count, unsigned step, float4 results) {
    const uint4 bits = __builtin_bit_cast(uint4, results);
    queue_epilogue({position, count, step, bits.x, bits.y, bits.z, bits.w});
}

// These land at once. It is the PTX interpreter that checks the waiting.
inline void start_copy(void* to, const void* from, bool exists) {
    *static_cast<uint4*>(to) = exists ? *static_cast<const uint4*>(from) : uint4();
}
inline void commit_copies() {}
template <unsigned PENDING> void wait_for_copies() {}

// A value of each of the warp's lanes.
template <class T> struct Lanes {
    const Posting* postings;

    explicit Lanes(const T& mine) {
        static_assert(sizeof(T) <= sizeof(Posting));
        Posting posting;
        memcpy(&posting, &mine, sizeof(T));
        postings = exchange_in_warp(posting);
    }
    const T& operator[](unsigned lane) const { return *reinterpret_cast<const T*>(postings + lane); }
};

template <class T> T __shfl_sync(unsigned mask, T value, unsigned lane) {
    if (mask != 0xffffffff || lane >= 32) die("a shuffle is not of one whole warp");
    return Lanes<T>(value)[lane];
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
    if (mask != 0xffffffff || distance >= 32) die("a shuffle is not of one whole warp");
    return Lanes<T>(value)[threadIdx.x % 32 ^ distance];
}

// The two below follow the PTX manual's definitions of ldmatrix and mma.m16n8k16. A lane is thread `lane % 4` of
// group `lane / 4`.
template <bool TRANSPOSED> void load_matrices(unsigned (&to)[4], const unsigned short* row) {
    if (reinterpret_cast<uintptr_t>(row) % 16) die("a row for ldmatrix is not aligned to 16 bytes");
    const Lanes<const unsigned short*> rows(row);
    const unsigned group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (unsigned matrix = 0; matrix < 4; matrix++) {
        auto element = [&](unsigned i) -> unsigned { return TRANSPOSED ? rows[8 * matrix + i][group] : rows[8 * matrix + group][i]; };
        to[matrix] = element(pair) | element(pair + 1) << 16;
    }
}

inline void multiply_matrices(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Fragments {
        unsigned a[4], b[2];
    };
    const Lanes<Fragments> lanes({{a[0], a[1], a[2], a[3]}, {b0, b1}});
    auto half = [](unsigned pair, unsigned k) { return __uint_as_float(k % 2 ? pair & 0xffff0000 : pair << 16); };
    for (unsigned i = 0; i < 4; i++) {
        const unsigned row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
#pragma GCC unroll 16
        for (unsigned k = 0; k < 16; k++) {
            const unsigned left = lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2];
            sums[i] = fmaf(half(left, k), half(lanes[column * 4 + k % 8 / 2].b[k / 8], k), sums[i]);
        }
    }
}
