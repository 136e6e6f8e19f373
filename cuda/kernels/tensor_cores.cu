// Matrix products and convolutions on bfloat16 tensor cores, with float32 sums. It needs sm_80.
#include "matmul.cuh"

constexpr u32 DEPTH = 32;

// A tile is made of squares with this side. In each, a warp has 32 rows by 16 columns.
constexpr u32 SQUARE_SIDE = 64;

// In shared memory a tile keeps its operand's orientation, and `ldmatrix` transposes it if need be.
// Eight values of padding put any eight neighbouring rows in different banks.
template <class Operand, bool DEPTH_IS_INNER, u32 EXTENT>
struct HalfPanel : Fetcher<Operand, DEPTH_IS_INNER, EXTENT, DEPTH, (DEPTH_IS_INNER ? DEPTH : EXTENT) / 4, false> {
    using HalfPanel::Fetcher::Fetcher;
    static constexpr u32 PITCH = HalfPanel::INNERS + 8, HALVES = EXTENT * (DEPTH + 8);

    INLINE uint2 narrowed(uint4 quad) const {
        if (!(this->access() & AS_BFLOAT16)) {
            return make_uint2(pack_bfloat16(__uint_as_float(quad.x), __uint_as_float(quad.y)),
                              pack_bfloat16(__uint_as_float(quad.z), __uint_as_float(quad.w)));
        }
        if (this->access() & SINGLY) return make_uint2(quad.x | quad.y << 16, quad.z | quad.w << 16);
        return make_uint2(quad.x, quad.y);
    }

    INLINE void stash(u16* tile) const {
        tile += this->first_outer() * PITCH + this->first_inner();
#pragma unroll
        for (u32 quad = 0; quad < this->QUADS; quad++) {
            *reinterpret_cast<uint2*>(tile + quad * this->OUTER_STEP * PITCH) = narrowed(this->quads[quad]);
        }
    }

    // Sixteen rows or columns from `first`, by sixteen of the depth from `k`. The registers are the
    // first and the second eight at the first eight of the depth, and then at the second eight.
    static INLINE void read(u32 (&to)[4], const u16* tile, u32 first, u32 k) {
        const u32 lane = threadIdx.x % WARP;
        first += lane / 8 % 2 * 8, k += lane / 16 * 8;
        const u32 at = DEPTH_IS_INNER ? (first + lane % 8) * PITCH + k : (k + lane % 8) * PITCH + first;
        load_matrices<!DEPTH_IS_INNER>(to, tile + at);
    }
};

template <u32 SQUARES, class A, bool A_DEPTH_IS_INNER, class B, bool B_DEPTH_IS_INNER>
INLINE void tensor_product(const ProductArgs<A, B>& args) {
    constexpr u32 SIDE = SQUARES * SQUARE_SIDE;
    using Left = HalfPanel<A, A_DEPTH_IS_INNER, SIDE>;
    using Right = HalfPanel<B, B_DEPTH_IS_INNER, SIDE>;
    constexpr u32 BUFFER = Left::HALVES + Right::HALVES;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, row = warp / 4 * 32, column = warp % 4 * 16;

    const Task task(args.layout, SIDE, SIDE);
    Left a(args.a, task.batch, task.row, task.depth);
    Right b(args.b, task.batch, task.column, task.depth);
    args.program.install();

    // By sixteen rows and eight columns.
    float sums[2 * SQUARES][2 * SQUARES][4] = {};
    u16* tiles = shared_at<u16>(0);
    auto stash = [&](u32 buffer) {
        a.stash(tiles + buffer * BUFFER);
        b.stash(tiles + buffer * BUFFER + Left::HALVES);
    };
    pipeline<DEPTH, false>(args.layout, task, a, b, stash, [&](u32 buffer) {
#pragma unroll
        for (u32 k = 0; k < DEPTH; k += 16) {
            u32 right[SQUARES][4], left[4];
#pragma unroll
            for (u32 j = 0; j < SQUARES; j++) {
                Right::read(right[j], tiles + buffer * BUFFER + Left::HALVES, j * SQUARE_SIDE + column, k);
            }
#pragma unroll
            for (u32 i = 0; i < 2 * SQUARES; i++) {
                Left::read(left, tiles + buffer * BUFFER, i / 2 * SQUARE_SIDE + row + i % 2 * 16, k);
#pragma unroll
                for (u32 j = 0; j < 2 * SQUARES; j++) {
                    multiply_matrices(sums[i][j], left, right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
                }
            }
        }
    });

#pragma unroll
    for (u32 square = 0; square < SQUARES * SQUARES; square++) {
        const u32 down = square / SQUARES, across = square % SQUARES;
        finish_rectangle<SQUARE_SIDE, SQUARE_SIDE, 1>(args, task, down * SQUARE_SIDE, across * SQUARE_SIDE, [&](float* stage) {
            constexpr u32 PITCH = SQUARE_SIDE + STAGE_PADDING;
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                const float* from = sums[2 * down + i / 2][2 * across + i % 2];
                float* to = stage + (row + i / 2 * 16 + lane / 4) * PITCH + column + i % 2 * 8 + lane % 4 * 2;
                *reinterpret_cast<float2*>(to) = make_float2(from[0], from[1]);
                *reinterpret_cast<float2*>(to + 8 * PITCH) = make_float2(from[2], from[3]);
            }
        });
    }
}

#define SQUARED(name, squares, blocks, A, a_inner, B, b_inner) \
    KERNEL(name, THREADS, blocks, ProductArgs<A, B>) { tensor_product<squares, A, a_inner, B, b_inner>(a); }
#define EVERY_SIZE(name, ...)                      \
    SQUARED(name##_tensor_large, 2, 1, __VA_ARGS__) \
    SQUARED(name##_tensor_medium, 1, 2, __VA_ARGS__)

EACH_PRODUCT(EVERY_SIZE)
SQUARED(matmul_tt_tensor_medium, 1, 2, Matrix, false, Matrix, true)
