// What most kernels share: element types, division by constants, and combining values across threads.
//
// A kernel's arguments are written field by field in ../src/kernels, in the order that they have here.
#pragma once

#ifdef __CUDACC__
#include "hardware.cuh"
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;

INLINE u64 thread_position() { return u64(blockIdx.x) * THREADS + threadIdx.x; }

INLINE float infinity() { return __uint_as_float(0x7f800000); }

template <class T> INLINE T lesser(T a, T b) { return b < a ? b : a; }

INLINE float4 add_quads(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }

enum DType : u32 { BOOL, U8, I32, F16, BF16, F32 };

struct Half {
    u16 bits;
    INLINE operator float() const { return widen_half(bits); }
};

struct BFloat {
    u16 bits;
    INLINE operator float() const { return __uint_as_float(u32(bits) << 16); }
};

// Rounds to nearest, ties to even.
INLINE BFloat narrow_to_bfloat(float value) {
    u32 bits = __float_as_uint(value);
    return {u16(value != value ? (bits >> 16) | 0x40 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16)};
}

INLINE u8 narrow_to_byte(float value) { return u8(fminf(fmaxf(value, 0.0f), 255.0f)); }

// Calls `body` with `data` as a pointer to its real type.
template <class Body> INLINE auto with_type(const void* data, u32 dtype, Body body) {
    switch (dtype) {
    case F32: return body(static_cast<const float*>(data));
    case BF16: return body(static_cast<const BFloat*>(data));
    case F16: return body(static_cast<const Half*>(data));
    case I32: return body(static_cast<const int*>(data));
    default: return body(static_cast<const u8*>(data));
    }
}

template <class T, class Index> INLINE T load_as(const void* data, u32 dtype, Index at) {
    return with_type(data, dtype, [&](auto typed) { return T(typed[at]); });
}

// Floats are rounded to nearest. Integers are truncated and saturate, and NaN gives zero.
template <class Index> INLINE void store_float(void* data, u32 dtype, Index at, float value) {
    switch (dtype) {
    case F32: static_cast<float*>(data)[at] = value; break;
    case BF16: static_cast<BFloat*>(data)[at] = narrow_to_bfloat(value); break;
    case F16: static_cast<u16*>(data)[at] = narrow_to_half(value); break;
    case I32: static_cast<int*>(data)[at] = __float2int_rz(value); break;
    case U8: static_cast<u8*>(data)[at] = narrow_to_byte(value); break;
    default: static_cast<u8*>(data)[at] = value != 0.0f;
    }
}

INLINE void store_double(void* data, u32 dtype, u64 at, double value) {
    if (dtype == I32) {
        // From a double, the hardware turns NaN into the least integer.
        static_cast<int*>(data)[at] = value == value ? __double2int_rz(value) : 0;
    } else {
        store_float(data, dtype, at, float(value));
    }
}

// Division by a number that the host knew, as a multiplication and a shift.
struct Divisor {
    u64 value;
    u32 magic, shift;

    // For numbers below 2^31.
    INLINE u32 divide(u32 n) const { return (__umulhi(n, magic) + n) >> shift; }

    INLINE u64 divide(u64 n) const { return n >> 31 ? n / value : divide(u32(n)); }

    // Returns the remainder, and leaves the quotient in `n`.
    template <class Index> INLINE Index split(Index& n) const {
        Index whole = n;
        n = divide(n);
        return whole - n * Index(value);
    }
};

// Where a position of a broadcast falls in the tensor itself. The axes are merged so that, from the
// innermost on, they are in turn kept and repeated. The outermost needs no divisor.
template <class Index> INLINE Index broadcast_source(Index position, const Divisor* axes, u32 count, bool is_kept) {
    Index offset = 0, stride = 1;
#pragma unroll 1
    for (u32 axis = 0; axis < count; axis++, is_kept = !is_kept) {
        Index index = axes[axis].split(position);
        if (is_kept) {
            offset += index * stride;
            stride *= Index(axes[axis].value);
        }
    }
    return is_kept ? offset + position * stride : offset;
}

struct Broadcast {
    Divisor axes[5];
    u32 count, innermost_is_kept;

    template <class Index> INLINE Index source(Index position) const {
        return broadcast_source(position, axes, count, innermost_is_kept);
    }
};

INLINE float swap_across(float value, u32 distance) { return __shfl_xor_sync(ALL_LANES, value, distance); }

// Combines the values of the threads that are multiples of `width` apart within each run of `span`
// threads, in a fixed order, and gives each the result. Both are powers of two, `combine` is
// commutative, and the whole block calls this.
template <class T, class Combine> INLINE T combine_across(T value, u32 width, u32 span, Combine combine) {
    for (u32 distance = width; distance < span && distance < WARP; distance *= 2) {
        value = combine(value, swap_across(value, distance));
    }
    u32 step = width < WARP ? WARP : width;
    if (span > step) {
        __shared__ T posted[THREADS];
        posted[threadIdx.x] = value;
        __syncthreads();
        u32 first = (threadIdx.x & ~(span - 1)) + (threadIdx.x & (step - 1));
        value = posted[first];
        for (u32 next = step; next < span; next += step) value = combine(value, posted[first + next]);
        __syncthreads();
    }
    return value;
}

INLINE float sum_across(float value, u32 width, u32 span) {
    return combine_across(value, width, span, [](float a, float b) { return a + b; });
}

// Calls `body` with an integer or vector type of `bytes`: 1, 2, 4 or 16.
template <class Body> INLINE void with_unit(u32 bytes, Body body) {
    switch (bytes) {
    case 16: body(uint4()); break;
    case 4: body(u32()); break;
    case 2: body(u16()); break;
    default: body(u8());
    }
}
