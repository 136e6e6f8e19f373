// Matrix products and convolutions in true float32, tiled in shared memory and again in registers.
#include "fetcher.cuh"
#include "matmul.cuh"

// A block computes ROWS by COLUMNS, DEPTH at a time, and a thread DOWN by ACROSS blocks of 4x4 of that.
// Where that leaves threads over, they form slices that each take a share of the depth.
// ../src/kernels/tiling.rs has the same table.
template <u32 ROWS_, u32 COLUMNS_, u32 DEPTH_, u32 DOWN_, u32 ACROSS_, bool PLAIN_> struct Tile {
    static constexpr u32 ROWS = ROWS_, COLUMNS = COLUMNS_, DEPTH = DEPTH_, DOWN = DOWN_, ACROSS = ACROSS_;
    static constexpr bool PLAIN = PLAIN_;
    static constexpr u32 HEIGHT = ROWS / DOWN, WIDTH = COLUMNS / ACROSS, SLICES = 16 * THREADS / (HEIGHT * WIDTH);
};
using Large = Tile<128, 128, 8, 2, 2, true>;
using Medium = Tile<64, 64, 32, 2, 1, false>;
using Small = Tile<32, 32, 32, 1, 1, false>;
using Wide = Tile<32, 128, 32, 2, 1, false>;
using Narrow = Tile<128, 16, 16, 1, 1, false>;

// In shared memory a tile is [DEPTH][EXTENT + 4]. Where it must be transposed, a warp takes two quads
// from each of sixteen rows, which that padding spreads over all the banks.
template <class Operand, bool DEPTH_IS_INNER, u32 EXTENT, class T>
struct Panel : Fetcher<Operand, DEPTH_IS_INNER, EXTENT, T::DEPTH, DEPTH_IS_INNER ? 2 : EXTENT / 4, T::PLAIN> {
    using Panel::Fetcher::Fetcher;
    static constexpr u32 PITCH = EXTENT + 4, FLOATS = T::DEPTH * PITCH;

    static INLINE u32 place(u32 outer, u32 inner) { return DEPTH_IS_INNER ? inner * PITCH + outer : outer * PITCH + inner; }

    // Turns the quads into float32, on a card that has no tensor cores for them.
    INLINE void widen() {
        const u32 access = this->access();
        auto rounded = [](u32 bits) { return u32(narrow_to_bfloat(__uint_as_float(bits)).bits) << 16; };
#pragma unroll
        for (uint4& q : this->quads) {
            q = access & ROUNDED_TO_BFLOAT16 ? make_uint4(rounded(q.x), rounded(q.y), rounded(q.z), rounded(q.w))
                : access & SINGLY            ? make_uint4(q.x << 16, q.y << 16, q.z << 16, q.w << 16)
                                             : make_uint4(q.x << 16, q.x & ~0xffff, q.y << 16, q.y & ~0xffff);
        }
    }

    INLINE void stash(u32 tile) {
        if (!this->is_busy()) return;
        if (this->access() >= AS_BFLOAT16) widen();
#pragma unroll
        for (u32 quad = 0; quad < this->QUADS; quad++) {
            const uint4 q = this->quads[quad];
            const float4 v =
                make_float4(__uint_as_float(q.x), __uint_as_float(q.y), __uint_as_float(q.z), __uint_as_float(q.w));
            float* to = shared_at<float>(0) + tile + place(this->first_outer(), this->first_inner()) +
                        quad * place(this->OUTER_STEP, this->INNER_STEP);
            if (DEPTH_IS_INNER) {
                to[0] = v.x, to[PITCH] = v.y, to[2 * PITCH] = v.z, to[3 * PITCH] = v.w;
            } else {
                *reinterpret_cast<float4*>(to) = v;
            }
        }
    }
};

// Goes through a task's depth with two buffers in shared memory. While `multiply` works on one, the
// next tiles are in flight, and then `stash` puts them in the other: one barrier a tile.
// UNROLLED writes the loop out for both buffers, which makes every address in shared memory a constant.
template <u32 DEPTH, bool UNROLLED, class A, class B, class Stash, class Multiply>
INLINE void pipeline(const Layout& layout, const Task& task, A& a, B& b, Stash stash, Multiply multiply) {
    u32 k = task.depth;
    const u32 end = lesser(layout.depth, k + layout.part_depth);
    auto has_more_after = [&](u32 buffer) {
        stash(buffer);
        __syncthreads();
        k += DEPTH;
        if (k < end) a.fetch(k), b.fetch(k);
        multiply(buffer);
        return k < end;
    };
    a.fetch(k), b.fetch(k);
    if constexpr (UNROLLED) {
#pragma unroll 1
        while (has_more_after(0) && has_more_after(1)) {}
    } else {
#pragma unroll 1
        for (u32 buffer = 0; has_more_after(buffer); buffer ^= 1) {}
    }
}

// Four floats from each of COUNT places that are APART floats from one another.
template <u32 COUNT, u32 APART> INLINE void read_quads(float (&to)[4 * COUNT], const float* from) {
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
        const float4 v = *reinterpret_cast<const float4*>(from + i * APART);
        to[4 * i] = v.x, to[4 * i + 1] = v.y, to[4 * i + 2] = v.z, to[4 * i + 3] = v.w;
    }
}

template <class T, class A, bool A_DEPTH_IS_INNER, class B, bool B_DEPTH_IS_INNER>
INLINE void product(const ProductArgs<A, B>& args) {
    using Left = Panel<A, A_DEPTH_IS_INNER, T::ROWS, T>;
    using Right = Panel<B, B_DEPTH_IS_INNER, T::COLUMNS, T>;
    constexpr u32 BUFFER = Left::FLOATS + Right::FLOATS, SHARE = T::DEPTH / T::SLICES;

    // A warp covers a compact patch in Z order: lanes one apart share their rows, and lanes two apart
    // their columns, which lets shared memory serve each 16-byte read in the fewest cycles.
    constexpr u32 LANES_ACROSS = T::WIDTH < 32 ? T::WIDTH / 4 : 8, WARPS_ACROSS = T::WIDTH / 4 / LANES_ACROSS;
    const u32 slice = threadIdx.x / (THREADS / T::SLICES), warp = threadIdx.x % (THREADS / T::SLICES) / WARP;
    const u32 lane = threadIdx.x % WARP;
    const u32 column = 4 * (warp % WARPS_ACROSS * LANES_ACROSS + lane / 4 % (LANES_ACROSS / 2) * 2 + lane % 2);
    const u32 row = 4 * (warp / WARPS_ACROSS * (WARP / LANES_ACROSS) + lane / (2 * LANES_ACROSS) * 2 + lane / 2 % 2);

    const Task task(args.layout, T::ROWS, T::COLUMNS);
    Left a(args.a, task.batch, task.row, task.depth);
    Right b(args.b, task.batch, task.column, task.depth);

    float sums[4 * T::DOWN][4 * T::ACROSS] = {};
    const float* first_left = shared_at<float>(0) + slice * SHARE * Left::PITCH + row;
    const float* first_right = shared_at<float>(0) + Left::FLOATS + slice * SHARE * Right::PITCH + column;
    auto stash = [&](u32 buffer) {
        a.stash(buffer * BUFFER);
        b.stash(buffer * BUFFER + Left::FLOATS);
    };
    // With a transposed left operand, unrolling takes more registers than there are.
    pipeline<T::DEPTH, T::PLAIN && A_DEPTH_IS_INNER>(args.layout, task, a, b, stash, [&](u32 buffer) {
        const float *lefts = first_left + buffer * BUFFER, *rights = first_right + buffer * BUFFER;
#pragma unroll
        for (u32 k = 0; k < SHARE; k++) {
            float left[4 * T::DOWN], right[4 * T::ACROSS];
            read_quads<T::DOWN, T::HEIGHT>(left, lefts + k * Left::PITCH);
            read_quads<T::ACROSS, T::WIDTH>(right, rights + k * Right::PITCH);
#pragma unroll
            for (u32 i = 0; i < 4 * T::DOWN; i++) {
#pragma unroll
                for (u32 j = 0; j < 4 * T::ACROSS; j++) sums[i][j] = fmaf(left[i], right[j], sums[i][j]);
            }
        }
    });

#pragma unroll
    for (u32 down = 0; down < T::DOWN; down++) {
        const Task again(args.layout, T::ROWS, T::COLUMNS, block_again());
        finish_rectangle<T::HEIGHT, T::COLUMNS, T::SLICES>(args, again, down * T::HEIGHT, 0, [&](float* stage) {
            stage += (slice * T::HEIGHT + row) * (T::COLUMNS + STAGE_PADDING) + column;
#pragma unroll
            for (u32 i = 0; i < 4 * T::ACROSS; i++) {
                const float* from = &sums[4 * down + i % 4][i / 4 * 4];
                float* to = stage + i % 4 * (T::COLUMNS + STAGE_PADDING) + i / 4 * T::WIDTH;
                *reinterpret_cast<float4*>(to) = make_float4(from[0], from[1], from[2], from[3]);
            }
        });
    }
}

#define TILED(name, T, blocks, A, a_inner, B, b_inner) \
    KERNEL(name, THREADS, blocks, ProductArgs<A, B>) { product<T, A, a_inner, B, b_inner>(a); }
// Transposed patches need more registers than two large blocks leave.
#define EVERY_TILE(name, A, a_inner, ...)                                                 \
    TILED(name##_large, Large, a_inner || A::IS_STRIDED ? 2 : 1, A, a_inner, __VA_ARGS__) \
    TILED(name##_medium, Medium, 2, A, a_inner, __VA_ARGS__)                              \
    TILED(name##_small, Small, 3, A, a_inner, __VA_ARGS__)                                \
    TILED(name##_narrow, Narrow, 3, A, a_inner, __VA_ARGS__)

EACH_PRODUCT(EVERY_TILE)
TILED(matmul_tt_medium, Medium, 2, Matrix, false, Matrix, true)
// A small batch through a large layer is bound by reading the weights, of which this has more in flight.
TILED(matmul_nn_wide, Wide, 2, Matrix, true, Matrix, false)
TILED(matmul_nt_wide, Wide, 2, Matrix, true, Matrix, true)
