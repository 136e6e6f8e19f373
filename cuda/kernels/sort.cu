// Stable sorting, and the scattered sum that is built on it so as to need no atomics.
//
// A key is a value's rank above its position, so keys are distinct and equal values keep their order.
#include "fault.cuh"

constexpr u32 KEYS_PER_BLOCK = 1024;

// A whole number that is ordered as the value is, with NaN last.
INLINE u32 rank_of(const void* values, u32 dtype, u64 at) {
    constexpr u32 SIGN = 0x80000000;
    if (dtype == I32) return static_cast<const u32*>(values)[at] ^ SIGN;
    const float value = load_as<float>(values, dtype, at);
    return value != value ? ~0u : value < 0.0f ? ~__float_as_uint(value) : __float_as_uint(value) | SIGN;
}

struct RunArgs {
    // Plain values if their kind is NO_FAULT.
    Indices source;
    u64* keys;
    Divisor runs_per_row;
    u32 rows, len, log_run;
};

// Makes the keys, and sorts each run of a row in shared memory with a bitonic network.
KERNEL(sort_runs, THREADS, 4, RunArgs) {
    __shared__ u64 keys[KEYS_PER_BLOCK];
    const u32 run = 1 << a.log_run;
    auto for_each_key = [&](auto body) {
        for (u32 i = threadIdx.x; i < KEYS_PER_BLOCK; i += THREADS) {
            u64 row = (u64(blockIdx.x) * KEYS_PER_BLOCK + i) >> a.log_run;
            const u32 position = u32(a.runs_per_row.split(row)) * run + (i & (run - 1));
            body(keys[i], row < a.rows && position < a.len, row * a.len + position, position);
        }
    };
    for_each_key([&](u64& key, bool exists, u64 at, u32 position) {
        key = ~0ull;
        if (!exists) return;
        u32 rank = a.source.kind == NO_FAULT ? rank_of(a.source.data, a.source.dtype, at) : u32(a.source.get(at));
        key = u64(rank) << 32 | position;
    });
    for (u32 merged = 1; merged < run; merged *= 2) {
        for (u32 gap = merged; gap > 0; gap /= 2) {
            __syncthreads();
            for (u32 pair = threadIdx.x; pair < KEYS_PER_BLOCK / 2; pair += THREADS) {
                // The first round of a merge compares mirror images, so every round sorts upwards.
                const u32 low = 2 * pair - (pair & (gap - 1)), high = gap == merged ? low ^ (2 * gap - 1) : low + gap;
                const u64 first = keys[low], second = keys[high];
                if (first > second) keys[low] = second, keys[high] = first;
            }
        }
    }
    __syncthreads();
    for_each_key([&](u64& key, bool exists, u64 at, u32) {
        if (exists) a.keys[at] = key;
    });
}

// How many of `count` sorted keys are below `key`.
INLINE u32 keys_below(const u64* keys, u32 count, u64 key) {
    u32 low = 0;
    while (low < count) {
        const u32 middle = (low + count) / 2;
        if (__ldg(keys + middle) < key) {
            low = middle + 1;
        } else {
            count = middle;
        }
    }
    return low;
}

struct MergeArgs {
    const u64* from;
    u64* to;
    Divisor len;
    u32 count, run;
};

// Merges pairs of sorted runs: each key finds its place by a search of the other run.
KERNEL(merge_runs, THREADS, 4, MergeArgs) {
    const u32 at = u32(thread_position()), len = u32(a.len.value);
    if (at >= a.count) return;
    u32 row = at;
    const u32 position = a.len.split(row), own = position & ~(a.run - 1), other = own ^ a.run;
    const u64 key = a.from[at];
    const u32 below = other < len ? keys_below(a.from + (row * len + other), lesser(a.run, len - other), key) : 0;
    a.to[row * len + (own & other) + (position - own) + below] = key;
}

struct ArrangeArgs {
    const u64* keys;
    const void* values;
    void* sorted;
    int* order;
    Divisor len;
    u32 count, element_bytes;
};

KERNEL(arrange_by_keys, THREADS, 4, ArrangeArgs) {
    const u32 at = u32(thread_position());
    if (at >= a.count) return;
    const u32 position = u32(a.keys[at]), source = a.len.divide(at) * u32(a.len.value) + position;
    a.order[at] = position;
    with_unit(a.element_bytes, [&](auto unit) {
        static_cast<decltype(unit)*>(a.sorted)[at] = static_cast<const decltype(unit)*>(a.values)[source];
    });
}

// Where one index, such as a padding token, has this many sorted entries in a row, they are added up beforehand.
constexpr u32 ENTRIES_PER_CHUNK = 256;

struct ScatterArgs {
    // The sorted keys of the indices.
    const u64* keys;
    // [outer, count, inner], [outer, count / ENTRIES_PER_CHUNK, inner] and [outer, len, inner]
    const float* values;
    float *chunk_totals, *totals;
    // Of the totals that this launch writes: all their rows, and those for each outer index.
    u64 rows, inner;
    Divisor len;
    u32 count, span;

    INLINE float add_entries(float total, u64 outer, u64 column, u32 first, u32 end) const {
        const float* from = values + outer * count * inner + column;
#pragma unroll 8
        for (u32 entry = first; entry < end; entry++) total += __ldg(from + u32(__ldg(keys + entry)) * inner);
        return total;
    }
};

KERNEL(scatter_chunks, THREADS, 4, ScatterArgs) {
    const u64 row = u64(blockIdx.x) * (THREADS / a.span) + threadIdx.x / a.span;
    if (row >= a.rows) return;
    u64 outer = row;
    const u32 first = u32(a.len.split(outer)) * ENTRIES_PER_CHUNK, end = first + ENTRIES_PER_CHUNK;
    if (a.keys[first] >> 32 != a.keys[end - 1] >> 32) return;
    for (u64 column = threadIdx.x & (a.span - 1); column < a.inner; column += a.span) {
        a.chunk_totals[row * a.inner + column] = a.add_entries(0.0f, outer, column, first, end);
    }
}

// `span` threads find the entries that picked their row, and add them up in their first order.
KERNEL(scatter_add, THREADS, 4, ScatterArgs) {
    const u64 row = u64(blockIdx.x) * (THREADS / a.span) + threadIdx.x / a.span;
    if (row >= a.rows) return;
    u64 outer = row;
    const u64 index = a.len.split(outer);
    const u32 first = keys_below(a.keys, a.count, index << 32);
    const u32 end = first + keys_below(a.keys + first, a.count - first, (index + 1) << 32);
    const u32 first_chunk = (first + ENTRIES_PER_CHUNK - 1) / ENTRIES_PER_CHUNK, end_chunk = end / ENTRIES_PER_CHUNK;
    const u32 head_end = lesser(end, first_chunk * ENTRIES_PER_CHUNK);
    const u32 tail = first_chunk < end_chunk ? end_chunk * ENTRIES_PER_CHUNK : head_end;
    for (u64 column = threadIdx.x & (a.span - 1); column < a.inner; column += a.span) {
        float total = a.add_entries(0.0f, outer, column, first, head_end);
        const float* chunks = a.chunk_totals + outer * (a.count / ENTRIES_PER_CHUNK) * a.inner + column;
#pragma unroll 8
        for (u32 chunk = first_chunk; chunk < end_chunk; chunk++) total += __ldg(chunks + chunk * a.inner);
        a.totals[row * a.inner + column] = a.add_entries(total, outer, column, tail, end);
    }
}
