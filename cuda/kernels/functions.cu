// The machine that runs a fusion: any chain of elementwise operations, up to a whole optimizer update,
// in one pass over memory. ../src/kernels/fused.rs compiles its programs.
//
// A thread takes four positions at a time, so one dispatch serves a warp's 128. The latest result stays
// in registers, and older ones in the thread's own slots of shared memory.
#pragma once
#include "functions.cuh"
#include "math.cuh"

#define NAME(name, of_floats, of_integers) name,
enum Code : u32 { COPY, STORE, FUNCTIONS(NAME, NAME) SELECT };
#undef NAME
#define ONE(name, of_floats, of_integers) +1
constexpr u32 FIRST_BINARY = STORE + 1 UNARY_FUNCTIONS(ONE, ONE);
#undef ONE

// An operand is a slot, one of the scalars, or the latest result.
constexpr u32 FIRST_SCALAR = 64, MOST_SCALARS = 48, LATEST = 255;
// In place of a scalar's type: its bits are in the program.
constexpr u32 CONSTANT = 255;

// The words of a program, each read as bytes or 16-bit quarters:
//   header       quarters: float32 inputs, all inputs, first instruction, end; then: lanes, offset of the slots
//   inputs       address; bytes: type, slot, axes, whether the innermost is kept; quarter 2: word of its axes
//   axes         a Divisor each
//   instructions bytes: code, three operands, slot for the result or LATEST; a STORE has the type in
//                place of that slot, and the address in a second word
//   scalars      address or bits; type. They are not copied but read, once a block. The first is not
//                zero after a fault, and then nothing is stored.
struct Program {
    // Where in shared memory the scalars and then the copied words go.
    u32 at;
    u16 copied, scalars;
    u64 words[400];

    // The block must synchronise before it evaluates.
    INLINE void install() const {
        for (u32 scalar = threadIdx.x; scalar < scalars; scalar += blockDim.x) {
            u64 source = words[copied + 2 * scalar], dtype = words[copied + 2 * scalar + 1];
            shared_at<float>(at)[scalar] =
                dtype == CONSTANT ? __uint_as_float(u32(source)) : load_as<float>(global_at<u8>(source), dtype, 0);
        }
        // Arguments are read fastest when a whole warp wants the same word.
        for (u32 word = threadIdx.x / WARP; word < copied; word += blockDim.x / WARP) {
            u64 value = words[word];
            if (threadIdx.x % WARP == 0) shared_at<u64>(at + 4 * MOST_SCALARS)[word] = value;
        }
    }
};

INLINE u32 byte_of(u64 word, u32 index) { return u32(word >> (8 * index)) & 0xff; }
INLINE u32 quarter_of(u64 word, u32 index) { return u32(word >> (16 * index)) & 0xffff; }

OUT_OF_LINE float long_function(u32 code, float x, float y) {
    switch (code) {
#define CASE(name, of_floats, of_integers) case name: return of_floats;
    FUNCTIONS(SKIP, CASE)
#undef CASE
    default: return x;
    }
}

// One thread's use of an installed program. Only the first `lanes()` threads of a block have slots.
template <class Index> struct Machine {
    const float* scalars;
    const u64* words;

    INLINE explicit Machine(u32 at) : scalars(shared_at<float>(at)), words(shared_at<u64>(at + 4 * MOST_SCALARS)) {}

    INLINE u32 lanes() const { return quarter_of(words[1], 0); }

    // Computes `count` positions, at most four, that are `step` apart. `latest` is a product's result there.
    INLINE void evaluate(Index first, Index step, u32 count, float4 latest) const {
        if (scalars[0] != 0.0f) return;
        const u64 header = words[0];
        const u32 stride = lanes();
        float4* slots = shared_at<float4>(quarter_of(words[1], 1)) + threadIdx.x;
        Index positions[4];
#pragma unroll
        for (u32 i = 0; i < 4; i++) positions[i] = i < count ? first + i * step : first;
        load_inputs(quarter_of(header, 0), quarter_of(header, 1), positions, slots, stride);

        for (u32 word = quarter_of(header, 2); word < quarter_of(header, 3); word++) {
            const u64 instruction = words[word];
            auto operand = [&](u32 which) {
                u32 source = byte_of(instruction, 1 + which);
                if (source < FIRST_SCALAR) return slots[source * stride];
                if (source == LATEST) return latest;
                float scalar = scalars[source - FIRST_SCALAR];
                return make_float4(scalar, scalar, scalar, scalar);
            };
            const u32 code = byte_of(instruction, 0), target = byte_of(instruction, 4);
            if (code == STORE) {
                store(global_at<u8>(words[++word]), target, positions, count, operand(0));
                continue;
            }
            latest = apply(code, operand);
            if (target != LATEST) slots[target * stride] = latest;
        }
    }

    INLINE void locate(u64 input, const Index (&positions)[4], Index (&offsets)[4]) const {
        const Divisor* axes = reinterpret_cast<const Divisor*>(words + quarter_of(input, 2));
        Index rest[4], stride = 1;
        bool is_kept = byte_of(input, 3);
#pragma unroll
        for (u32 i = 0; i < 4; i++) rest[i] = positions[i], offsets[i] = 0;
#pragma unroll 1
        for (u32 axis = 0; axis < byte_of(input, 2); axis++, is_kept = !is_kept) {
            const Divisor size = axes[axis];
#pragma unroll
            for (u32 i = 0; i < 4; i++) offsets[i] += size.split(rest[i]) * (is_kept ? stride : 0);
            if (is_kept) stride *= Index(size.value);
        }
#pragma unroll
        for (u32 i = 0; i < 4; i++) offsets[i] += rest[i] * (is_kept ? stride : 0);
    }

    INLINE void load_inputs(u32 floats, u32 all, const Index (&positions)[4], float4* slots, u32 stride) const {
        constexpr u32 TOGETHER = 3;
        const u64* inputs = words + 2;
        Index at[4];
        // Several inputs are asked for before any is used, so that their latencies overlap.
#pragma unroll 1
        for (u32 next = 0; next < floats; next += TOGETHER) {
            float4 loaded[TOGETHER];
#pragma unroll
            for (u32 i = 0; i < TOGETHER; i++) {
                if (next + i >= floats) break;
                const float* data = global_at<float>(inputs[2 * (next + i)]);
                locate(inputs[2 * (next + i) + 1], positions, at);
                loaded[i] = make_float4(data[at[0]], data[at[1]], data[at[2]], data[at[3]]);
            }
#pragma unroll
            for (u32 i = 0; i < TOGETHER; i++) {
                if (next + i >= floats) break;
                slots[byte_of(inputs[2 * (next + i) + 1], 1) * stride] = loaded[i];
            }
        }
#pragma unroll 1
        for (u32 next = floats; next < all; next++) {
            const u64 input = inputs[2 * next + 1];
            locate(input, positions, at);
            slots[byte_of(input, 1) * stride] =
                with_type(global_at<u8>(inputs[2 * next]), byte_of(input, 0), [&](auto data) {
                    return make_float4(float(data[at[0]]), float(data[at[1]]), float(data[at[2]]), float(data[at[3]]));
                });
        }
    }

    static INLINE void store(void* data, u32 dtype, const Index (&positions)[4], u32 count, float4 result) {
        const float values[4] = {result.x, result.y, result.z, result.w};
        auto store_all = [&](u32 dtype) {
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                if (i < count) store_float(data, dtype, positions[i], values[i]);
            }
        };
        // The common types get loops of their own.
        dtype == F32 ? store_all(F32) : dtype == BF16 ? store_all(BF16) : store_all(dtype);
    }

    template <class Operand> static INLINE float4 apply(u32 code, Operand operand) {
        const float4 a = operand(0), b = code >= FIRST_BINARY ? operand(1) : a;
        auto each = [&](auto f) { return make_float4(f(a.x, b.x), f(a.y, b.y), f(a.z, b.z), f(a.w, b.w)); };
#define EACH(result) return each([&](float x, float y) -> float { return result; })
        switch (code) {
        case COPY: return a;
#define CASE(name, of_floats, of_integers) case name: EACH(of_floats);
        FUNCTIONS(CASE, SKIP)
#undef CASE
        case SELECT: {
            const float4 c = operand(2);
            return make_float4(a.x != 0.0f ? b.x : c.x, a.y != 0.0f ? b.y : c.y, a.z != 0.0f ? b.z : c.z,
                               a.w != 0.0f ? b.w : c.w);
        }
        default: EACH(long_function(code, x, y));
        }
#undef EACH
    }
};
