// What the float32 and the tensor-core products share: their arguments, the loop over the depth, and the
// handing of results to a fusion.
#pragma once
#include "fusion.cuh"
#include "operands.cuh"

struct Layout {
    // If set, results are written here, part after part, and there is no program.
    float* direct;
    Divisor column_tiles, row_tiles, parts;
    u32 rows, columns, depth, part_depth, len;
};

template <class A, class B> struct ProductArgs {
    A a;
    B b;
    Layout layout;
    Program program;
};

// The share of the work that is this block's.
struct Task {
    u32 batch, part, row, column, depth;

    INLINE Task(const Layout& layout, u32 height, u32 width) : batch(blockIdx.x) {
        column = layout.column_tiles.split(batch) * width;
        row = layout.row_tiles.split(batch) * height;
        part = layout.parts.split(batch);
        depth = part * layout.part_depth;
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

// Results pass through shared memory a rectangle at a time, with this many floats after each row.
constexpr u32 STAGE_PADDING = 4;

// Adds up the slices of the staged rectangle, of which `rows` by `columns` exist, and writes it or runs
// the fusion on it. A warp takes neighbouring columns, so its accesses coalesce at any alignment.
OUT_OF_LINE void drain(float* direct, u32 program, u32 first, u32 stride, u32 rows, u32 columns, u32 height,
                       u32 log_width, u32 slices) {
    const Machine<u32> machine(program);
    const u32 lanes = direct ? THREADS : machine.lanes(), pitch = (1 << log_width) + STAGE_PADDING;
    if (threadIdx.x >= lanes) return;
#pragma unroll 1
    for (u32 item = threadIdx.x; (item >> log_width) * 4 < rows; item += lanes) {
        const u32 row = (item >> log_width) * 4, column = item & ((1 << log_width) - 1);
        if (column >= columns) continue;
        const float* staged = shared_at<float>(0) + row * pitch + column;
        float sums[4] = {};
#pragma unroll 1
        for (u32 slice = 0; slice < slices; slice++, staged += height * pitch) {
#pragma unroll
            for (u32 i = 0; i < 4; i++) sums[i] += staged[i * pitch];
        }
        const u32 position = first + row * stride + column, count = lesser(rows - row, 4u);
        if (direct) {
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                if (i < count) global_at<float>(u64(direct))[position + i * stride] = sums[i];
            }
        } else {
            machine.evaluate(position, stride, count, make_float4(sums[0], sums[1], sums[2], sums[3]));
        }
    }
}

__host__ __device__ constexpr u32 log_of(u32 power) { return power == 1 ? 0 : 1 + log_of(power / 2); }

// Finishes the HEIGHT by WIDTH rectangle at `row` and `column` of the tile, which `stage` writes.
template <u32 HEIGHT, u32 WIDTH, u32 SLICES, class Args, class Stage>
INLINE void finish_rectangle(const Args& a, const Task& task, u32 row, u32 column, Stage stage) {
    const Layout& layout = a.layout;
    row += task.row, column += task.column;
    if (row >= layout.rows || column >= layout.columns) return;
    __syncthreads();
    stage(shared_at<float>(0));
    __syncthreads();
    const u32 first = task.part * layout.len + (task.batch * layout.rows + row) * layout.columns + column;
    drain(layout.direct, a.program.at, first, layout.columns, lesser(layout.rows - row, HEIGHT),
          lesser(layout.columns - column, WIDTH), HEIGHT, log_of(WIDTH), SLICES);
}

// A kernel for each kind of product, as `X(name, A, whether A's depth is inner, B, whether B's is)`.
// Two transposed matrices are rare, and are left to the caller.
#define EACH_PRODUCT(X)                                  \
    X(matmul_nn, Matrix, true, Matrix, false)            \
    X(matmul_nt, Matrix, true, Matrix, true)             \
    X(matmul_tn, Matrix, false, Matrix, false)           \
    X(conv, Patches<false>, true, Matrix, false)         \
    X(conv_input, Patches<true>, true, Filters, true)    \
    X(conv_kernel, Patches<false>, false, Matrix, false)
