// The sum of a split matmul's parts, and elementwise operations on integers. Other fusions are generated.
#include "fault.cuh"
#include "functions.cuh"

struct PartsArgs {
    // [count, len]
    const float* parts;
    u32 len, count, groups;
};

// Adds up the parts in a fixed order and hands the sums to the epilogue. Each thread has four positions,
// and each group of threads takes a share of the parts.
KERNEL(sum_parts, THREADS, 3, PartsArgs) {
    __shared__ float4 posted[THREADS];
    const u32 lanes = THREADS / a.groups, lane = threadIdx.x & (lanes - 1);
    const u32 first = 4 * (blockIdx.x * lanes + lane);
    float sums[4] = {};
#pragma unroll 4
    for (u32 part = threadIdx.x / lanes; part < a.count; part += a.groups) {
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            if (first + i < a.len) sums[i] += __ldg(a.parts + (part * a.len + first + i));
        }
    }
    float4 total = make_float4(sums[0], sums[1], sums[2], sums[3]);
    posted[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= lanes || first >= a.len) return;
    for (u32 other = 1; other < a.groups; other++) total = add_quads(total, posted[other * lanes + lane]);
    run_epilogue(first, lesser(a.len - first, 4u), 1, total);
}

#define NAME(name, of_floats, of_integers) name,
enum Code : u32 { COPY, FUNCTIONS(NAME) SELECT };
#undef NAME

// In place of an operand's type: it is `constant`.
constexpr u32 CONSTANT = 255;

struct IntegerOperand {
    const void* data;
    u32 dtype;
    int constant;
    Broadcast view;

    INLINE int get(u64 position, bool is_condition) const {
        if (dtype == CONSTANT) return constant;
        const u64 at = view.source(position);
        if (dtype == I32) return static_cast<const int*>(data)[at];
        const float value = load_as<float>(data, dtype, at);
        return is_condition ? value != 0.0f : __float2int_rz(value);
    }
};

struct IntegerArgs {
    IntegerOperand operands[3];
    void* output;
    const Fault* halting;
    // Null for an operation that cannot overflow.
    Fault* fault;
    u64 len;
    u32 code, dtype;
};

INLINE bool is_int32(i64 value) { return value == i64(int(value)); }

// Exact if the result fits in int32, and outside that range otherwise.
INLINE i64 integer_power(i64 base, i64 power) {
    if (base >= -1 && base <= 1) return power == 0 ? 1 : power % 2 ? base : base * base;
    i64 result = 1;
    for (; power > 0 && is_int32(result); power--) result *= base;
    return result;
}

INLINE i64 apply_to_integers(u32 code, i64 x, i64 y, i64 z) {
    switch (code) {
#define CASE(name, of_floats, of_integers) case name: return of_integers;
    FUNCTIONS(CASE)
#undef CASE
    case SELECT: return x ? y : z;
    // A copy.
    default: return x;
    }
}

// One int32 operation, which float32 could not hold. It gives int32 or bool.
KERNEL(integers, THREADS, 4, IntegerArgs) {
    const u64 position = thread_position();
    if (position >= a.len) return;
    const u32 halted = a.halting->kind;
    const i64 result = apply_to_integers(a.code, a.operands[0].get(position, a.code == SELECT),
                                         a.operands[1].get(position, false), a.operands[2].get(position, false));
    if (halted) return;
    if (!is_int32(result)) a.fault->claim(ARITHMETIC_OVERFLOW);
    if (a.dtype == I32) {
        static_cast<int*>(a.output)[position] = int(result);
    } else {
        static_cast<u8*>(a.output)[position] = result != 0;
    }
}
