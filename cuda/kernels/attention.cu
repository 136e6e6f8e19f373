// Attention and its gradients, with no score in global memory.
//
// A block makes SIDE rows by SIDE columns of one head of an output. It goes through the rows on the other side (the
// keys, or for their gradient the queries) SIDE at a time. One product gives the weight of each pair of rows, and a
// second adds up the weighted rows. A thread has 4x4 of each product, and ACROSS threads share a row.
#include "hash.cuh"
#include "math.cuh"

constexpr u32 SIDE = 64, ACROSS = SIDE / 4;

// Shared memory has two tiles. The padding spreads a column of quads over all the banks.
constexpr u32 PITCH = SIDE + 4;
INLINE float* left_tile() { return shared_at<float>(0); }
INLINE float* right_tile() { return shared_at<float>(SIDE * PITCH * sizeof(float)); }

// The thread's rows are the four from `own_row`. Its columns of an output are the four from `own_column`, and the rows
// on the other side that it weighs are ACROSS apart.
INLINE u32 own_row() { return threadIdx.x / ACROSS * 4; }
INLINE u32 own_column() { return threadIdx.x % ACROSS * 4; }
INLINE u32 other_row(u32 j) { return threadIdx.x % ACROSS + j * ACROSS; }

using Square = float[4][4];

template <class Body> INLINE void for_square(Body body) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
#pragma unroll
        for (u32 j = 0; j < 4; j++) body(i, j);
    }
}

// Up to SIDE steps of one head of a tensor [batch, steps, heads, size].
struct Rows {
    u32 offset, stride, count, size;

    INLINE Rows(u32 sample, u32 first, u32 steps, u32 head, u32 heads, u32 size)
        : offset(((sample * steps + first) * heads + head) * size), stride(heads * size),
          count(lesser(steps - first, SIDE)), size(size) {}

    // Copies the columns from `first` on into a tile, with zeros past the edges.
    INLINE void load(float* tile, const float* tensor, u32 first) const {
        const u32 column = first + own_column();
#pragma unroll 2
        for (u32 pass = 0; pass < SIDE; pass += THREADS / ACROSS) {
            const u32 row = pass + threadIdx.x / ACROSS;
            const float* from = tensor + (offset + row * stride + column);
            float4 quad = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
            if (row < count && column < size) {
                auto one = [&](u32 by) { return column + by < size ? __ldg(from + by) : 0.0f; };
                quad = size % 4 ? make_float4(one(0), one(1), one(2), one(3))
                                : __ldg(reinterpret_cast<const float4*>(from));
            }
            *reinterpret_cast<float4*>(tile + row * PITCH + own_column()) = quad;
        }
    }

    INLINE void store(float* tensor, u32 first, const Square& sums) const {
        for_square([&](u32 i, u32 j) {
            const u32 row = own_row() + i, column = first + own_column() + j;
            if (row < count && column < size) tensor[offset + row * stride + column] = sums[i][j];
        });
    }
};

// A quad from each of four rows of a tile that are `apart`.
INLINE void read_square(Square& to, const float* from, u32 apart) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        const float4 quad = *reinterpret_cast<const float4*>(from + i * apart * PITCH);
        to[i][0] = quad.x;
        to[i][1] = quad.y;
        to[i][2] = quad.z;
        to[i][3] = quad.w;
    }
}

// The dot product of each of the block's rows with each of the others.
INLINE void dot_products(Square& dots, const float* own_tensor, Rows own, const float* other_tensor, Rows others) {
    for_square([&](u32 i, u32 j) { dots[i][j] = 0.0f; });
    for (u32 first = 0; first < own.size; first += SIDE) {
        __syncthreads();
        own.load(left_tile(), own_tensor, first);
        others.load(right_tile(), other_tensor, first);
        __syncthreads();
        const u32 depth = own_row() < own.count ? lesser(own.size - first, SIDE) : 0;
#pragma unroll 1
        for (u32 k = 0; k < depth; k += 4) {
            Square left, right;
            read_square(left, left_tile() + own_row() * PITCH + k, 1);
            read_square(right, right_tile() + other_row(0) * PITCH + k, ACROSS);
#pragma unroll
            for (u32 by = 0; by < 4; by++) {
                for_square([&](u32 i, u32 j) { dots[i][j] = fmaf(left[i][by], right[j][by], dots[i][j]); });
            }
        }
    }
}

// Adds the weighted columns of `others` from `first` on to the sums of the block's `count` rows.
INLINE void add_weighted(Square& sums, u32 count, const Square& weights, const float* tensor, Rows others, u32 first) {
    __syncthreads();
    for_square([&](u32 i, u32 j) { left_tile()[(own_row() + i) * PITCH + other_row(j)] = weights[i][j]; });
    others.load(right_tile(), tensor, first);
    __syncthreads();
    const u32 depth = own_row() < count ? others.count : 0;
#pragma unroll 1
    for (u32 k = 0; k < depth; k += 4) {
        Square left, right;
        read_square(left, left_tile() + own_row() * PITCH + k, 1);
        read_square(right, right_tile() + k * PITCH + own_column(), 1);
#pragma unroll
        for (u32 by = 0; by < 4; by++) {
            for_square([&](u32 i, u32 j) { sums[i][j] = fmaf(left[i][by], right[by][j], sums[i][j]); });
        }
    }
}

struct AttentionArgs {
    const float *query, *key, *value;
    // Each is null if there is none.
    const u8* mask;
    const u32* seeds;
    // Only for the gradients.
    const float *of_result, *denominators, *centres;
    // The result and its denominators; or the queries' gradient; or the keys' and the values'.
    float *output, *second_output;
    Divisor column_tiles, row_tiles, block_heads;
    u32 queries, keys, heads, key_heads, size, value_size;
    u32 mask_steps[4];
    u32 is_causal, threshold;
    float scale, kept;
};

// The share of the work that is this block's.
struct Task {
    u32 sample, column, row, head;

    INLINE explicit Task(const AttentionArgs& a, u32 block = blockIdx.x) : sample(block) {
        column = a.column_tiles.split(sample) * SIDE;
        row = a.row_tiles.split(sample) * SIDE;
        head = a.block_heads.split(sample);
    }
};

// One head of one sample.
struct Head {
    const AttentionArgs& a;
    u32 sample, head;

    INLINE Rows queries(u32 first, u32 size) const { return {sample, first, a.queries, head, a.heads, size}; }

    INLINE Rows keys(u32 first, u32 size) const {
        return {sample, first, a.keys, head / (a.heads / a.key_heads), a.key_heads, size};
    }

    // Of the denominators and the centres.
    INLINE u32 place_of(u32 query) const { return (sample * a.queries + query) * a.heads + head; }

    INLINE float of_query(const float* values, u32 query) const {
        return query < a.queries ? __ldg(values + place_of(query)) : 0.0f;
    }

    INLINE bool sees(u32 query, u32 key) const {
        if (query >= a.queries || key >= a.keys || (a.is_causal && key > query)) return false;
        const u32* steps = a.mask_steps;
        return !a.mask || __ldg(a.mask + (sample * steps[0] + head * steps[1] + query * steps[2] + key * steps[3]));
    }

    INLINE u64 random_bits(u32 query) const {
        return a.seeds ? mix(__ldg(a.seeds + sample), u64(head) * a.queries + query) : 0;
    }

    INLINE float dropout(u64 bits, u32 key) const {
        if (!a.seeds) return 1.0f;
        return scramble(scramble(u32(bits) + key) ^ u32(bits >> 32)) < a.threshold ? 0.0f : a.kept;
    }

    // Turns the dot products of queries with keys into the weights that the values had, and those of the results'
    // gradient with values into the gradient of the former. `query_of(n)` gives a thread's nth query.
    template <bool OWNS_QUERIES, class Query, class Key>
    INLINE void differentiate(Square& weights, Square& slopes, Query query_of, Key key_of) const {
#pragma unroll
        for (u32 n = 0; n < 4; n++) {
            const u32 query = query_of(n);
            const float denominator = of_query(a.denominators, query), centre = of_query(a.centres, query);
            const u64 bits = random_bits(query);
#pragma unroll
            for (u32 m = 0; m < 4; m++) {
                float& weight = OWNS_QUERIES ? weights[n][m] : weights[m][n];
                float& slope = OWNS_QUERIES ? slopes[n][m] : slopes[m][n];
                const float score = exponential(weight * a.scale - denominator), kept = dropout(bits, key_of(m));
                const bool is_seen = sees(query, key_of(m));
                weight = is_seen ? score * kept : 0.0f;
                slope = is_seen ? score * (slope * kept - centre) * a.scale : 0.0f;
            }
        }
    }
};

INLINE u32 keys_seen_from(const AttentionArgs& a, u32 row) { return a.is_causal ? lesser(a.keys, row + SIDE) : a.keys; }

// A running softmax: each tile of keys may raise a row's largest logit, which shrinks what has been added up.
KERNEL(attention, THREADS, 2, AttentionArgs) {
    const Task task(a);
    const Head head{a, task.sample, task.head};
    const Rows queries = head.queries(task.row, a.size);
    Square sums = {};
    float tops[4] = {-infinity(), -infinity(), -infinity(), -infinity()}, totals[4] = {};
    for (u32 first = 0; first < keys_seen_from(a, task.row); first += SIDE) {
        Square weights;
        dot_products(weights, a.query, queries, a.key, head.keys(first, a.size));
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const u32 query = task.row + own_row() + i;
            float top = tops[i];
#pragma unroll
            for (u32 j = 0; j < 4; j++) {
                weights[i][j] = head.sees(query, first + other_row(j)) ? weights[i][j] * a.scale : -infinity();
                top = fmaxf(top, weights[i][j]);
            }
            top = combine_across(top, 1, ACROSS, [](float p, float q) { return fmaxf(p, q); });
            const float offset = top == -infinity() ? 0.0f : top, shrink = exponential(tops[i] - offset);
            const u64 bits = head.random_bits(query);
            tops[i] = top;
            totals[i] *= shrink;
#pragma unroll
            for (u32 j = 0; j < 4; j++) {
                const float weight = exponential(weights[i][j] - offset);
                totals[i] += weight;
                weights[i][j] = weight * head.dropout(bits, first + other_row(j));
                sums[i][j] *= shrink;
            }
        }
        add_weighted(sums, queries.count, weights, a.value, head.keys(first, a.value_size), task.column);
    }
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        const float total = sum_across(totals[i], 1, ACROSS), share = total == 0.0f ? 0.0f : 1.0f / total;
#pragma unroll
        for (u32 j = 0; j < 4; j++) sums[i][j] *= share;
        if (task.column + own_column() == 0 && own_row() + i < queries.count) {
            a.second_output[head.place_of(task.row + own_row() + i)] = tops[i] + logarithm(total);
        }
    }
    head.queries(task.row, a.value_size).store(a.output, task.column, sums);
}

KERNEL(attention_query_gradient, THREADS, 2, AttentionArgs) {
    const Task task(a);
    const Head head{a, task.sample, task.head};
    const Rows queries = head.queries(task.row, a.size);
    Square sums = {};
    for (u32 first = 0; first < keys_seen_from(a, task.row); first += SIDE) {
        Square weights, slopes;
        dot_products(weights, a.query, queries, a.key, head.keys(first, a.size));
        dot_products(slopes, a.of_result, head.queries(task.row, a.value_size), a.value,
                     head.keys(first, a.value_size));
        head.differentiate<true>(
            weights, slopes, [&](u32 i) { return task.row + own_row() + i; },
            [&](u32 j) { return first + other_row(j); });
        add_weighted(sums, queries.count, slopes, a.key, head.keys(first, a.size), task.column);
    }
    queries.store(a.output, task.column, sums);
}

// A block makes the keys' gradient, or in the tiles of columns after those the values'.
struct KeyTask : Task {
    bool is_of_values;
    u32 size;

    INLINE KeyTask(const AttentionArgs& a, u32 block) : Task(a, block), is_of_values(column >= a.size) {
        size = is_of_values ? a.value_size : a.size;
        if (is_of_values) column -= (a.size + SIDE - 1) / SIDE * SIDE;
    }

    INLINE Rows keys(const AttentionArgs& a, u32 size) const { return {sample, row, a.keys, head, a.key_heads, size}; }
};

// Each gradient is summed over the heads that share its keys.
KERNEL(attention_key_gradient, THREADS, 2, AttentionArgs) {
    const KeyTask task(a, blockIdx.x);
    const Rows keys = task.keys(a, a.size);
    const u32 group = a.heads / a.key_heads;
    Square sums = {};
    for (Head head{a, task.sample, task.head * group}; head.head < (task.head + 1) * group; head.head++) {
        for (u32 first = a.is_causal ? task.row : 0; first < a.queries; first += SIDE) {
            Square weights, slopes = {};
            dot_products(weights, a.key, keys, a.query, head.queries(first, a.size));
            if (!task.is_of_values) {
                dot_products(slopes, a.value, task.keys(a, a.value_size), a.of_result,
                             head.queries(first, a.value_size));
            }
            head.differentiate<false>(
                weights, slopes, [&](u32 j) { return first + other_row(j); },
                [&](u32 i) { return task.row + own_row() + i; });
            for_square([&](u32 i, u32 j) { weights[i][j] = task.is_of_values ? weights[i][j] : slopes[i][j]; });
            const KeyTask again(a, block_again());
            const float* weighted = again.is_of_values ? a.of_result : a.query;
            add_weighted(sums, keys.count, weights, weighted, head.queries(first, again.size), again.column);
        }
    }
    const KeyTask again(a, block_again());
    again.keys(a, again.size).store(again.is_of_values ? a.second_output : a.output, again.column, sums);
}
