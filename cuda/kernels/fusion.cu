// Fusions on their own, after the parts of a split sum, and on integers.
#include "fault.cuh"
#include "fusion.cuh"

struct FusionArgs {
    u64 len;
    Program program;
};

template <class Index> INLINE void run_fusion(const FusionArgs& a) {
    a.program.install();
    __syncthreads();
    const Machine<Index> machine(a.program.at);
    const Index len = Index(a.len), lanes = blockDim.x;
    for (Index first = blockIdx.x * 4 * lanes + threadIdx.x; first < len; first += gridDim.x * 4 * lanes) {
        u32 count = 1 + (first + lanes < len) + (first + 2 * lanes < len) + (first + 3 * lanes < len);
        machine.evaluate(first, lanes, count, float4());
    }
}

KERNEL(fusion, THREADS, 4, FusionArgs) { run_fusion<u32>(a); }
KERNEL(fusion_long, THREADS, 2, FusionArgs) { run_fusion<u64>(a); }

struct PartsArgs {
    // [count, len]
    const float* parts;
    u32 len, count, groups;
    Program program;
};

// Adds up the parts in a fixed order and hands the sums to a fusion. Groups of as many threads as
// the program has lanes each take a share of the parts.
KERNEL(sum_parts, THREADS, 3, PartsArgs) {
    const u32 lanes = quarter_of(a.program.words[1], 0), group = threadIdx.x / lanes;
    const u32 first = blockIdx.x * 4 * lanes + (threadIdx.x & (lanes - 1));
    a.program.install();
    float sums[4] = {};
#pragma unroll 4
    for (u32 part = group < a.groups ? group : a.count; part < a.count; part += a.groups) {
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            if (first + i * lanes < a.len) sums[i] += __ldg(a.parts + (part * a.len + first + i * lanes));
        }
    }
    float4 *posted = shared_at<float4>(0), total = make_float4(sums[0], sums[1], sums[2], sums[3]);
    posted[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= lanes || first >= a.len) return;
    for (u32 other = 1; other < a.groups; other++) {
        const float4 more = posted[other * lanes + threadIdx.x];
        total = make_float4(total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w);
    }
    u32 count = 1 + (first + lanes < a.len) + (first + 2 * lanes < a.len) + (first + 3 * lanes < a.len);
    Machine<u32>(a.program.at).evaluate(first, lanes, count, total);
}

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
    const u32* halted;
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
    FUNCTIONS(CASE, CASE)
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
    const u32 halted = *a.halted;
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
