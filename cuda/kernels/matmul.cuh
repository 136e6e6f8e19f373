// What the float32 and the tensor-core matmuls share: their arguments, and the handing of results to the epilogue.
#pragma once
#include "operands.cuh"

struct Layout {
    Divisor column_tiles, row_tiles, parts;
    u32 rows, columns, depth, part_depth, len;
};

template <class A, class B> struct ProductArgs {
    A a;
    B b;
    Layout layout;
};

// The share of the work that is this block's.
struct Task {
    u32 batch, part, row, column, depth;

    INLINE Task(const Layout& layout, u32 height, u32 width, u32 block = blockIdx.x) : batch(block) {
        column = layout.column_tiles.split(batch) * width;
        row = layout.row_tiles.split(batch) * height;
        part = layout.parts.split(batch);
        depth = part * layout.part_depth;
    }
};

// Results pass through shared memory a rectangle at a time, with this many floats after each row.
constexpr u32 STAGE_PADDING = 4;

// Finishes the HEIGHT by WIDTH rectangle at `row` and `column` of the tile, which `stage` writes: adds up its
// slices and runs the epilogue. So that accesses coalesce, neighbouring threads take neighbouring quads, or single
// columns where rows are not whole quads. Each part of a split depth has its results `len` positions after the last's.
template <u32 HEIGHT, u32 WIDTH, u32 SLICES, class Args, class Stage>
INLINE void finish_rectangle(const Args& a, const Task& task, u32 row, u32 column, Stage stage) {
    constexpr u32 PITCH = WIDTH + STAGE_PADDING, LANES = WIDTH / 4;
    const Layout& layout = a.layout;
    row += task.row, column += task.column;
    if (row >= layout.rows || column >= layout.columns) return;
    __syncthreads();
    stage(shared_at<float>(0));
    __syncthreads();
    const bool by_quads = layout.columns % 4 == 0;
    const u32 step = by_quads ? 1 : LANES, across = threadIdx.x % LANES * (by_quads ? 4 : 1);
    const u32 height = column + across < layout.columns ? lesser(layout.rows - row, HEIGHT) : 0;
    const u32 count = by_quads ? 4 : lesser((layout.columns - column - across + LANES - 1) / LANES, 4u);
    const u32 first = task.part * layout.len + task.batch * layout.rows * layout.columns + column + across;
    auto read = [&](const float* from) {
        if (by_quads) return *reinterpret_cast<const float4*>(from);
        return make_float4(from[0], from[LANES], from[2 * LANES], from[3 * LANES]);
    };
#pragma unroll 1
    for (u32 down = threadIdx.x / LANES; down < height; down += THREADS / LANES) {
        const float* staged = shared_at<float>(0) + down * PITCH + across;
        float4 total = read(staged);
#pragma unroll
        for (u32 slice = 1; slice < SLICES; slice++) total = add_quads(total, read(staged + slice * HEIGHT * PITCH));
        run_epilogue(first + a.a.result_row(row + down, layout.columns), count, step, total);
    }
}

// A kernel for each kind of product, as `X(name, A, whether A's depth is inner, B, whether B's is)`.
// Two transposed matrices are rare, and are left to the caller.
#define EACH_PRODUCT(X)                              \
    X(matmul_nn, Matrix, true, Matrix, false)        \
    X(matmul_nt, Matrix, true, Matrix, true)         \
    X(matmul_tn, Matrix, false, Matrix, false)       \
    X(conv, Patches, true, Matrix, false)            \
    X(conv_input, PhasePatches, true, Filters, true) \
    X(conv_kernel, Patches, false, Matrix, false)
