// Matrix products and convolutions on bfloat16 tensor cores, with float32 sums. It needs sm_80, and
// both operands in bfloat16.
#include "matmul.cuh"

constexpr u32 DEPTH = 32;

// A tile is made of squares with this side. In each, a warp has 32 rows by 16 columns.
constexpr u32 SQUARE_SIDE = 64;

// The buffers in shared memory. One is multiplied while copies into the others are in flight.
constexpr u32 STAGES = 3;

// The values in 16 bytes, which are copied together.
constexpr u32 CHUNK = 8;

// An operand's tiles. In shared memory one keeps its operand's orientation, and `ldmatrix` transposes it if need be.
template <class Operand, bool DEPTH_IS_INNER, u32 EXTENT> struct HalfPanel {
    static constexpr u32 INNERS = DEPTH_IS_INNER ? DEPTH : EXTENT, HALVES = EXTENT * DEPTH;
    static constexpr u32 ROW_CHUNKS = INNERS / CHUNK, ROWS_AT_ONCE = THREADS / ROW_CHUNKS;
    static constexpr u32 CHUNKS = HALVES / CHUNK / THREADS;

    const Operand& operand;
    const u32 origin;
    // The index that is not the depth is the same for every tile, so its share of a place is found once.
    typename Operand::Place fixed[CHUNKS];

    static INLINE u32 own_outer(u32 chunk) { return threadIdx.x / ROW_CHUNKS + chunk * ROWS_AT_ONCE; }
    static INLINE u32 own_inner() { return threadIdx.x % ROW_CHUNKS * CHUNK; }

    // A row's chunks are permuted, so that the same chunk of eight neighbouring rows falls in different banks.
    static INLINE u32 place(u32 outer, u32 inner) {
        return outer * INNERS + (inner ^ (ROW_CHUNKS < 8 ? outer / 2 % 4 : outer % 8) * CHUNK);
    }

    INLINE HalfPanel(const Operand& operand, u32 batch, u32 origin) : operand(operand), origin(origin) {
        const u32 start = operand.start(batch);
#pragma unroll
        for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
            fixed[chunk] = DEPTH_IS_INNER ? operand.outer(origin + own_outer(chunk))
                                          : operand.inner(origin + own_inner());
            fixed[chunk].offset += start;
        }
    }

    INLINE Offset locate(u32 k, u32 chunk, u32 element) const {
        if (DEPTH_IS_INNER) return operand.locate(fixed[chunk], operand.inner(k + own_inner() + element));
        const auto inner = element ? operand.further(fixed[chunk], origin + own_inner(), element) : fixed[chunk];
        return operand.locate(operand.outer(k + own_outer(chunk)), inner);
    }

    // Starts to fill `tile` from depth `k` on. Values that are not aligned go through registers.
    INLINE void fetch(u16* tile, u32 k) const {
        const u16* data = static_cast<const u16*>(operand.data);
#pragma unroll
        for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
            u16* to = tile + place(own_outer(chunk), own_inner());
            if (!(operand.access & SINGLY)) {
                const Offset at = locate(k, chunk, 0);
                start_copy(to, data + (at.exists ? at.offset : 0), at.exists);
                continue;
            }
            auto one = [&](u32 element) -> u32 {
                const Offset at = locate(k, chunk, element);
                return at.exists ? __ldg(data + at.offset) : 0;
            };
            auto pair = [&](u32 first) { return one(first) | one(first + 1) << 16; };
            *reinterpret_cast<uint4*>(to) = make_uint4(pair(0), pair(2), pair(4), pair(6));
        }
    }

    // Sixteen rows or columns from `first`, by sixteen of the depth from `k`. The registers are the
    // first and the second eight at the first eight of the depth, and then at the second eight.
    static INLINE void read(u32 (&to)[4], const u16* tile, u32 first, u32 k) {
        const u32 lane = threadIdx.x % WARP;
        first += lane / 8 % 2 * 8, k += lane / 16 * 8;
        const u32 at = DEPTH_IS_INNER ? place(first + lane % 8, k) : place(k + lane % 8, first);
        load_matrices<!DEPTH_IS_INNER>(to, tile + at);
    }
};

template <u32 SQUARES, class A, bool A_DEPTH_IS_INNER, class B, bool B_DEPTH_IS_INNER>
INLINE void tensor_product(const ProductArgs<A, B>& args) {
    constexpr u32 SIDE = SQUARES * SQUARE_SIDE;
    using Left = HalfPanel<A, A_DEPTH_IS_INNER, SIDE>;
    using Right = HalfPanel<B, B_DEPTH_IS_INNER, SIDE>;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, row = warp / 4 * 32, column = warp % 4 * 16;

    const Task task(args.layout, SIDE, SIDE);
    const Left a(args.a, task.batch, task.row);
    const Right b(args.b, task.batch, task.column);
    const u32 steps = (lesser(args.layout.depth - task.depth, args.layout.part_depth) + DEPTH - 1) / DEPTH;
    auto tiles_of = [](u32 step) { return shared_at<u16>(0) + step % STAGES * (Left::HALVES + Right::HALVES); };

    // By sixteen rows and eight columns.
    float sums[2 * SQUARES][2 * SQUARES][4] = {};
    auto multiply = [&](const u16* tiles) {
#pragma unroll
        for (u32 k = 0; k < DEPTH; k += 16) {
            u32 right[SQUARES][4], left[4];
#pragma unroll
            for (u32 j = 0; j < SQUARES; j++) Right::read(right[j], tiles + Left::HALVES, j * SQUARE_SIDE + column, k);
#pragma unroll
            for (u32 i = 0; i < 2 * SQUARES; i++) {
                Left::read(left, tiles, i / 2 * SQUARE_SIDE + row + i % 2 * 16, k);
#pragma unroll
                for (u32 j = 0; j < 2 * SQUARES; j++) {
                    multiply_matrices(sums[i][j], left, right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
                }
            }
        }
    };
    // Each turn fetches one step, and multiplies the one that was fetched STAGES - 1 turns before. The barrier
    // shows that one's copies to all, and frees the buffer that was multiplied last.
#pragma unroll 1
    for (u32 step = 0; step < steps + STAGES - 1; step++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        if (step < steps) {
            a.fetch(tiles_of(step), task.depth + step * DEPTH);
            b.fetch(tiles_of(step) + Left::HALVES, task.depth + step * DEPTH);
        }
        commit_copies();
        if (step >= STAGES - 1) multiply(tiles_of(step - (STAGES - 1)));
    }

#pragma unroll
    for (u32 square = 0; square < SQUARES * SQUARES; square++) {
        const u32 down = square / SQUARES, across = square % SQUARES;
        finish_rectangle<SQUARE_SIDE, SQUARE_SIDE, 1>(args, task, down * SQUARE_SIDE, across * SQUARE_SIDE,
                                                      [&](float* stage) {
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
// Patches need more registers than two large blocks leave.
#define EVERY_SIZE(name, A, ...)                                             \
    SQUARED(name##_tensor_large, 2, A::IS_STRIDED ? 2 : 1, A, __VA_ARGS__) \
    SQUARED(name##_tensor_medium, 1, 2, A, __VA_ARGS__)

EACH_PRODUCT(EVERY_SIZE)
SQUARED(matmul_tt_tensor_medium, 1, 2, Matrix, false, Matrix, true)
