// Reductions and running sums along the middle axis of [outer, len, inner].
//
// A group of threads is `width` columns by `span / width` rows. How a sum is cut up depends only on the
// shape and the card, and long ones are kept in double precision.
#include "fault.cuh"

enum Reduction : u32 { SUM, MEAN, VARIANCE, MIN, MAX, ARG_MIN, ARG_MAX };

// What some rows of a column come to: a sum; the sums of distances from the column's first value and of
// their squares; or the largest value, negated for a minimum, and its row.
struct Partial {
    double first, second;
};

INLINE Partial swap_across(Partial p, u32 distance) {
    return {__shfl_xor_sync(ALL_LANES, p.first, distance), __shfl_xor_sync(ALL_LANES, p.second, distance)};
}

struct Adding {
    static INLINE Partial nothing() { return {0.0, 0.0}; }
    INLINE Partial operator()(Partial p, Partial q) const { return {p.first + q.first, p.second + q.second}; }
};

// NaN beats everything, and the earlier of equals wins.
struct Choosing {
    static INLINE Partial nothing() { return {-infinity(), infinity()}; }
    INLINE Partial operator()(Partial p, Partial q) const {
        const bool p_is_nan = p.first != p.first, q_is_nan = q.first != q.first;
        if (p.first == q.first || (p_is_nan && q_is_nan)) return p.second < q.second ? p : q;
        return p_is_nan || p.first > q.first ? p : q;
    }
};

// A long axis takes two launches: the first cuts it into parts, and the second reduces their partials.
struct ReduceArgs {
    const void* input;
    void *result, *mean;
    // [outer, parts, inner], in place of the input or of the results.
    const Partial* from_partials;
    Partial* to_partials;
    Fault* fault;
    u64 outer, len, inner;
    // The rows that this launch reads, and those of one part.
    u64 rows, part_rows;
    Divisor column_tiles, parts;
    u32 width, span, input_dtype, output_dtype, reduction;
};

// The rows of one column that a thread takes.
struct Walk {
    u64 offset, stride, row, end;
    u32 step;

    // Calls `body(values, first row)` on batches that are loaded together, and then on single values.
    template <class T, class Body> INLINE void over(const T* data, Body body) const {
        constexpr u32 BATCH = 8;
        const T* next = data + offset;
        u64 at = row;
#pragma unroll 1
        for (; at + (BATCH - 1) * step < end; at += BATCH * step) {
            T values[BATCH];
#pragma unroll
            for (u32 i = 0; i < BATCH; i++, next += stride) values[i] = *next;
            body(values, at);
        }
#pragma unroll 4
        for (; at < end; at += step, next += stride) {
            const T values[1] = {*next};
            body(values, at);
        }
    }
};

// `gather` gives the partial of a thread's walk over the data, whose column starts at `top`.
template <class Combine, class Gather, class Finish> INLINE void reduce(const ReduceArgs& a, Gather gather, Finish finish) {
    const u32 member = threadIdx.x & (a.span - 1), height = a.span / a.width;
    u64 outer = u64(blockIdx.x) * (THREADS / a.span) + threadIdx.x / a.span;
    const u64 column = a.column_tiles.split(outer) * a.width + (member & (a.width - 1)), part = a.parts.split(outer);
    const u64 row = part * a.part_rows + member / a.width, top = outer * a.len * a.inner + column;
    const Walk walk = {(outer * a.rows + row) * a.inner + column, height * a.inner, row,
                       lesser(a.rows, (part + 1) * a.part_rows), height};
    const bool exists = outer < a.outer && column < a.inner;

    Partial total = Combine::nothing();
    if (exists && a.from_partials) {
        walk.over(a.from_partials, [&](const auto& partials, u64) {
            for (const Partial& partial : partials) total = Combine()(total, partial);
        });
    } else if (exists) {
        total = with_type(a.input, a.input_dtype, [&](auto data) { return gather(walk, data, top); });
    }
    total = combine_across(total, a.width, a.span, Combine());
    if (!exists || member >= a.width) return;
    if (a.to_partials) {
        a.to_partials[(outer * a.parts.value + part) * a.inner + column] = total;
    } else {
        finish(total, outer * a.inner + column, top);
    }
}

INLINE bool fits_int32(double total) { return total >= -2147483648.0 && total <= 2147483647.0; }

// A batch is added in float32, except of int32, which that would round.
template <class T> INLINE float term_of(T value) { return value; }
INLINE double term_of(int value) { return value; }

KERNEL(reduce_sum, THREADS, 4, ReduceArgs) {
    auto gather = [](const Walk& walk, auto data, u64) {
        Partial total = Adding::nothing();
        walk.over(data, [&](const auto& values, u64) {
            decltype(term_of(values[0])) sum = 0;
            for (auto value : values) sum += term_of(value);
            total.first += sum;
        });
        return total;
    };
    reduce<Adding>(a, gather, [&](Partial total, u64 position, u64) {
        if (a.output_dtype == I32 && !fits_int32(total.first)) a.fault->claim(SUM_OVERFLOW);
        store_double(a.result, a.output_dtype, position, a.reduction == MEAN ? total.first / a.len : total.first);
    });
}

// The variance and the mean in one pass. A thread merges its batches by Chan's formula, which needs no double
// precision, and converts its result once.
KERNEL(reduce_moments, THREADS, 3, ReduceArgs) {
    auto gather = [](const Walk& walk, auto data, u64 top) {
        if (walk.row >= walk.end) return Adding::nothing();
        const auto origin = term_of(data[walk.offset]);
        using Real = decltype(term_of(*data));
        Real mean = 0, squares = 0;
        u32 taken = 0;
        walk.over(data, [&](const auto& values, u64) {
            constexpr Real BATCH = sizeof(values) / sizeof(values[0]);
            Real own_mean = 0, own_squares = 0;
            for (auto value : values) own_mean += term_of(value) - origin;
            own_mean *= 1 / BATCH;
            for (auto value : values) {
                const Real distance = term_of(value) - origin - own_mean;
                own_squares += distance * distance;
            }
            const Real count = taken, gap = own_mean - mean, step = gap * (BATCH / (count + BATCH));
            mean += step;
            squares += own_squares + gap * step * count;
            taken += u32(BATCH);
        });
        const double rows = taken;
        const double distance = double(origin) - term_of(data[top]) + mean;
        return Partial{rows * distance, squares + rows * distance * distance};
    };
    reduce<Adding>(a, gather, [&](Partial total, u64 position, u64 top) {
        const double offset = total.first / a.len, variance = total.second / a.len - offset * offset;
        store_double(a.result, a.output_dtype, position, variance < 0.0 ? 0.0 : variance);
        store_double(a.mean, a.output_dtype, position, load_as<double>(a.input, a.input_dtype, top) + offset);
    });
}

KERNEL(reduce_extreme, THREADS, 4, ReduceArgs) {
    const bool wants_least = a.reduction == MIN || a.reduction == ARG_MIN;
    auto gather = [&](const Walk& walk, auto data, u64) {
        Partial total = Choosing::nothing();
        walk.over(data, [&](const auto& values, u64 row) {
            auto best = term_of(values[0]);
            u32 index = 0, winner = 0;
            for (auto element : values) {
                const auto value = term_of(element);
                if (best == best && !(wants_least ? best <= value : best >= value)) best = value, winner = index;
                index++;
            }
            total = Choosing()(total, {wants_least ? -double(best) : double(best), double(row + winner * walk.step)});
        });
        return total;
    };
    reduce<Choosing>(a, gather, [&](Partial total, u64 position, u64) {
        const double value = wants_least ? -total.first : total.first;
        store_double(a.result, a.output_dtype, position, a.reduction >= ARG_MIN ? total.second : value);
    });
}

// A long axis is cut into parts, and takes two launches. The first has no output, and finds the parts' totals.
struct ScanArgs {
    const void* input;
    void* output;
    // [outer, parts, inner]
    double* part_totals;
    Fault* fault;
    u64 outer, len, inner, stretch;
    Divisor column_tiles, parts;
    u32 width, span, input_dtype, output_dtype;
};

// Each thread totals a stretch of a column, learns what came before it, and goes over it again.
KERNEL(running_sum, THREADS, 4, ScanArgs) {
    __shared__ double totals[THREADS];
    const u32 member = threadIdx.x & (a.span - 1), height = a.span / a.width;
    u64 outer = u64(blockIdx.x) * (THREADS / a.span) + threadIdx.x / a.span;
    const u64 column = a.column_tiles.split(outer) * a.width + (member & (a.width - 1)), part = a.parts.split(outer);
    const u64 first = (part * height + member / a.width) * a.stretch, top = outer * a.len * a.inner + column;
    const bool exists = outer < a.outer && column < a.inner;
    const u64 end = exists ? lesser(a.len, first + a.stretch) : 0;
    auto value = [&](u64 row) { return load_as<double>(a.input, a.input_dtype, top + row * a.inner); };
    auto part_total = [&](u64 part) -> double& { return a.part_totals[(outer * a.parts.value + part) * a.inner + column]; };

    double own = 0.0, total = 0.0;
    if (height > 1 || !a.output) {
        for (u64 row = first; row < end; row++) own += value(row);
        totals[threadIdx.x] = own;
        __syncthreads();
        for (u32 earlier = member & (a.width - 1); earlier < member; earlier += a.width) {
            total += totals[threadIdx.x - member + earlier];
        }
    }
    if (!exists) return;
    if (!a.output) {
        if (member / a.width == height - 1) part_total(part) = total + own;
        return;
    }
    for (u64 earlier = 0; earlier < part; earlier++) total += part_total(earlier);
    for (u64 row = first; row < end; row++) {
        total += value(row);
        if (a.output_dtype == I32 && !fits_int32(total)) a.fault->claim(RUNNING_SUM_OVERFLOW);
        store_double(a.output, a.output_dtype, top + row * a.inner, total);
    }
}
