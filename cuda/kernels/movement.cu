// Kernels that move elements without changing them, in the widest units that the layout allows.
#include "fault.cuh"

INLINE void copy_unit(u32 bytes, const void* from, i64 source, void* to, i64 target) {
    with_unit(bytes, [&](auto unit) {
        static_cast<decltype(unit)*>(to)[target] = static_cast<const decltype(unit)*>(from)[source];
    });
}

// Axes, innermost first, with the distance between neighbours in the source and in the target.
struct Axes {
    struct {
        Divisor size;
        i64 from, to;
    } axes[6];
    u64 count;

    INLINE void locate(u64 position, i64& source, i64& target) const {
#pragma unroll 1
        for (u32 axis = 0; axis < count; axis++) {
            const i64 index = axes[axis].size.split(position);
            source += index * axes[axis].from, target += index * axes[axis].to;
        }
    }
};

struct RearrangeArgs {
    const void* from;
    void* to;
    u64 len;
    Axes axes;
    u32 unit;
};

// Slices, flips, joins, and the transpositions that keep the last axis.
KERNEL(rearrange, THREADS, 4, RearrangeArgs) {
    const u64 position = thread_position();
    if (position >= a.len) return;
    i64 source = 0, target = 0;
    a.axes.locate(position, source, target);
    copy_unit(a.unit, a.from, source, a.to, target);
}

// The source's columns are neighbours in memory, and the target's rows.
struct TransposeArgs {
    const void* from;
    void* to;
    u64 rows, columns, row_stride, column_stride;
    Divisor row_tiles, column_tiles;
    Axes others;
    u32 unit;
};

// Goes through shared memory, so that both the reads and the writes coalesce.
KERNEL(transpose, THREADS, 4, TransposeArgs) {
    __shared__ u32 tile[WARP][WARP + 1];
    u64 rest = blockIdx.x;
    const u64 column = a.column_tiles.split(rest) * WARP, row = a.row_tiles.split(rest) * WARP;
    i64 source = row * a.row_stride + column, target = column * a.column_stride + row;
    a.others.locate(rest, source, target);
    const u32 lane = threadIdx.x % WARP;
    auto move = [&](auto unit) {
        using Unit = decltype(unit);
#pragma unroll
        for (u32 pass = 0; pass < WARP; pass += THREADS / WARP) {
            const u32 i = pass + threadIdx.x / WARP;
            if (row + i >= a.rows || column + lane >= a.columns) continue;
            tile[i][lane] = static_cast<const Unit*>(a.from)[source + i * a.row_stride + lane];
        }
        __syncthreads();
#pragma unroll
        for (u32 pass = 0; pass < WARP; pass += THREADS / WARP) {
            const u32 i = pass + threadIdx.x / WARP;
            if (column + i >= a.columns || row + lane >= a.rows) continue;
            static_cast<Unit*>(a.to)[target + i * a.column_stride + lane] = Unit(tile[lane][i]);
        }
    };
    a.unit == 4 ? move(u32()) : a.unit == 2 ? move(u16()) : move(u8());
}

// The sizes are in units. `pattern` is the filling, repeated to four bytes.
struct PadArgs {
    const void* from;
    void* to;
    u64 len, before, kept;
    Divisor row;
    u32 pattern, unit;
};

KERNEL(pad, THREADS, 4, PadArgs) {
    const u64 position = thread_position();
    if (position >= a.len) return;
    u64 row = position;
    const u64 column = a.row.split(row) - a.before;
    if (column < a.kept) return copy_unit(a.unit, a.from, row * a.kept + column, a.to, position);
    switch (a.unit) {
    case 16: static_cast<uint4*>(a.to)[position] = make_uint4(a.pattern, a.pattern, a.pattern, a.pattern); break;
    case 4: static_cast<u32*>(a.to)[position] = a.pattern; break;
    case 2: static_cast<u16*>(a.to)[position] = u16(a.pattern); break;
    default: static_cast<u8*>(a.to)[position] = u8(a.pattern);
    }
}

struct TakeArgs {
    // [outer, indices.len, row] and [outer, count, row]
    const void* from;
    void* to;
    Indices indices;
    u64 len;
    Divisor row, count;
    // Whether there is just one index, of the first of `count` rows.
    u32 consecutive, unit;
};

// This also gathers each batch, and streams it when the data is in the host's memory.
KERNEL(take, THREADS, 4, TakeArgs) {
    const u64 position = thread_position();
    if (position >= a.len) return;
    u64 outer = position;
    const u64 column = a.row.split(outer), entry = a.count.split(outer);
    i64 index = a.indices.get(a.consecutive ? 0 : entry);
    if (index < 0) return;
    if (a.consecutive) {
        if (index + a.count.value > a.indices.len) {
            Fault* fault = a.indices.fault;
            if (fault->claim(TOO_FEW_ROWS)) fault->value = index, fault->len = a.indices.len, fault->count = a.count.value;
            return;
        }
        index += entry;
    }
    copy_unit(a.unit, a.from, (outer * a.indices.len + index) * a.row.value + column, a.to, position);
}

struct OneHotArgs {
    Indices labels;
    float* to;
    u64 len;
    Divisor classes;
};

KERNEL(one_hot, THREADS, 4, OneHotArgs) {
    const u64 position = thread_position();
    if (position >= a.len) return;
    u64 row = position;
    const i64 column = a.classes.split(row);
    a.to[position] = a.labels.get(row) == column;
}

struct PutArgs {
    // [count, row] and [len, row]
    const void* from;
    void* to;
    const int* places;
    const Fault* halting;
    u64 units, len;
    Divisor row;
    u32 unit;
};

KERNEL(put_rows, THREADS, 4, PutArgs) {
    const u64 position = thread_position();
    if (position >= a.units) return;
    u64 row = position;
    const u64 column = a.row.split(row), place = i64(a.places[row]);
    if (place < a.len && !a.halting->kind) copy_unit(a.unit, a.from, position, a.to, place * a.row.value + column);
}
