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
// slices and runs the epilogue. A warp takes neighbouring quads, so its accesses coalesce. Each part of a split
// depth has its results `len` positions after those of the last.
template <u32 HEIGHT, u32 WIDTH, u32 SLICES, class Args, class Stage>
INLINE void finish_rectangle(const Args& a, const Task& task, u32 row, u32 column, Stage stage) {
    constexpr u32 PITCH = WIDTH + STAGE_PADDING, ROWS_AT_ONCE = THREADS / (WIDTH / 4);
    const Layout& layout = a.layout;
    row += task.row, column += task.column;
    if (row >= layout.rows || column >= layout.columns) return;
    __syncthreads();
    stage(shared_at<float>(0));
    __syncthreads();
    const u32 across = threadIdx.x % (WIDTH / 4) * 4;
    const u32 height = column + across < layout.columns ? lesser(layout.rows - row, HEIGHT) : 0;
    const u32 first = task.part * layout.len + task.batch * layout.rows * layout.columns + column + across;
#pragma unroll 1
    for (u32 down = threadIdx.x / (WIDTH / 4); down < height; down += ROWS_AT_ONCE) {
        const float4* staged = shared_at<float4>(4 * (down * PITCH + across));
        float4 total = *staged;
#pragma unroll
        for (u32 slice = 1; slice < SLICES; slice++) total = add_quads(total, staged[slice * HEIGHT * PITCH / 4]);
        const u32 count = lesser(layout.columns - column - across, 4u);
        run_epilogue(first + a.a.result_row(row + down, layout.columns), count, total);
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
