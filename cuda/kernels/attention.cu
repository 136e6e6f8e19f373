// Attention and its gradients, with no score in global memory.
//
// A warp makes up to SLICE elements of one row of one output. It goes through the rows on the other side 32 at
// a time: each lane works out the weight of one, and then all the lanes add up the weighted rows together.
#include "hash.cuh"
#include "math.cuh"

constexpr u32 PER_LANE = 4;
constexpr u32 SLICE = PER_LANE * WARP;

struct AttentionArgs {
    const float *query, *key, *value;
    // Each is null if there is none.
    const u8* mask;
    const u32* seeds;
    // Only for the gradients.
    const float *of_result, *denominators, *centres;
    float *output, *new_denominators;
    u32 batch, queries, keys, heads, key_heads, size, value_size;
    u32 mask_steps[4];
    u32 is_causal, threshold, is_of_values;
    float scale, kept;
};

// The part of an output of shape [batch, steps, heads, size] that a warp makes.
struct Part {
    u32 sample, step, head, first, size, lane;
    u64 row;
    float sums[PER_LANE] = {};

    INLINE Part(u32 steps, u32 heads, u32 size) : size(size), lane(threadIdx.x % WARP) {
        const u32 slices = (size + SLICE - 1) / SLICE;
        const u64 warp = thread_position() / WARP;
        row = warp / slices;
        first = u32(warp % slices) * SLICE;
        head = u32(row % heads);
        step = u32(row / heads % steps);
        sample = u32(row / heads / steps);
    }

    // Adds `count` rows that are `row_step` apart, each times the `weight` of the lane of its number.
    INLINE void add(const float* rows, u64 row_step, u32 count, float weight) {
        for (u32 other = 0; other < count; other++) {
            const float factor = __shfl_sync(ALL_LANES, weight, other);
#pragma unroll
            for (u32 i = 0; i < PER_LANE; i++) {
                const u32 place = first + i * WARP + lane;
                if (place < size) sums[i] = fmaf(factor, __ldg(rows + other * row_step + place), sums[i]);
            }
        }
    }

    INLINE void scale(float factor) {
#pragma unroll
        for (u32 i = 0; i < PER_LANE; i++) sums[i] *= factor;
    }

    INLINE void store(float* output) const {
#pragma unroll
        for (u32 i = 0; i < PER_LANE; i++) {
            const u32 place = first + i * WARP + lane;
            if (place < size) output[row * size + place] = sums[i];
        }
    }
};

INLINE float dot(const float* p, const float* q, u32 size) {
    float sum = 0.0f;
#pragma unroll 4
    for (u32 i = 0; i < size; i++) sum = fmaf(__ldg(p + i), __ldg(q + i), sum);
    return sum;
}

// One query of one head, and one key.
struct Pair {
    const AttentionArgs& a;
    u32 sample, head, query, key;

    INLINE u64 query_row() const { return (u64(sample) * a.queries + query) * a.heads + head; }
    INLINE u64 key_row() const { return (u64(sample) * a.keys + key) * a.key_heads + head / (a.heads / a.key_heads); }

    INLINE bool is_seen() const {
        if (query >= a.queries || key >= a.keys || (a.is_causal && key > query)) return false;
        const u32* steps = a.mask_steps;
        return !a.mask || a.mask[sample * steps[0] + head * steps[1] + query * steps[2] + key * steps[3]];
    }

    INLINE float logit() const {
        return dot(a.query + query_row() * a.size, a.key + key_row() * a.size, a.size) * a.scale;
    }

    INLINE float dropout() const {
        if (!a.seeds) return 1.0f;
        const u64 bits = mix(a.seeds[sample], u64(head) * a.queries + query);
        return scramble(scramble(u32(bits) + key) ^ u32(bits >> 32)) < a.threshold ? 0.0f : a.kept;
    }

    INLINE float score() const { return exponential(logit() - a.denominators[query_row()]); }

    // The gradient of the dot product of the query and the key.
    INLINE float slope() const {
        const u32 size = a.value_size;
        const float of_score = dot(a.of_result + query_row() * size, a.value + key_row() * size, size);
        return score() * (of_score * dropout() - a.centres[query_row()]) * a.scale;
    }
};

INLINE u32 keys_seen_by(const AttentionArgs& a, u32 query) { return a.is_causal ? lesser(a.keys, query + 1) : a.keys; }

KERNEL(attention, THREADS, 2, AttentionArgs) {
    Part part(a.queries, a.heads, a.value_size);
    if (part.sample >= a.batch) return;
    const u32 keys = keys_seen_by(a, part.step);
    float top = -infinity(), total = 0.0f;
    for (u32 first = 0; first < keys; first += WARP) {
        const Pair start{a, part.sample, part.head, part.step, first};
        const Pair pair{a, part.sample, part.head, part.step, first + part.lane};
        const float logit = pair.is_seen() ? pair.logit() : -infinity();
        const float new_top = fmaxf(top, combine_across(logit, 1, WARP, [](float p, float q) { return fmaxf(p, q); }));
        const float offset = new_top == -infinity() ? 0.0f : new_top;
        const float shrink = exponential(top - offset), weight = exponential(logit - offset);
        top = new_top;
        total = total * shrink + sum_across(weight, 1, WARP);
        part.scale(shrink);
        const float* values = a.value + start.key_row() * a.value_size;
        part.add(values, u64(a.key_heads) * a.value_size, lesser(WARP, keys - first), weight * pair.dropout());
    }
    part.scale(total == 0.0f ? 0.0f : 1.0f / total);
    part.store(a.output);
    if (part.first + part.lane == 0) a.new_denominators[part.row] = top + logarithm(total);
}

KERNEL(attention_query_gradient, THREADS, 2, AttentionArgs) {
    Part part(a.queries, a.heads, a.size);
    if (part.sample >= a.batch) return;
    const u32 keys = keys_seen_by(a, part.step);
    for (u32 first = 0; first < keys; first += WARP) {
        const Pair start{a, part.sample, part.head, part.step, first};
        const Pair pair{a, part.sample, part.head, part.step, first + part.lane};
        const float slope = pair.is_seen() ? pair.slope() : 0.0f;
        part.add(a.key + start.key_row() * a.size, u64(a.key_heads) * a.size, lesser(WARP, keys - first), slope);
    }
    part.store(a.output);
}

// The keys' gradient, or the values'.
KERNEL(attention_key_gradient, THREADS, 2, AttentionArgs) {
    const u32 size = a.is_of_values ? a.value_size : a.size, group = a.heads / a.key_heads;
    const float* rows = a.is_of_values ? a.of_result : a.query;
    Part part(a.keys, a.key_heads, size);
    if (part.sample >= a.batch) return;
    for (u32 head = part.head * group; head < (part.head + 1) * group; head++) {
        for (u32 first = a.is_causal ? part.step : 0; first < a.queries; first += WARP) {
            const Pair start{a, part.sample, head, first, part.step};
            const Pair pair{a, part.sample, head, first + part.lane, part.step};
            float weight = 0.0f;
            if (pair.is_seen()) weight = a.is_of_values ? pair.score() * pair.dropout() : pair.slope();
            part.add(rows + start.query_row() * size, u64(a.heads) * size, lesser(WARP, a.queries - first), weight);
        }
    }
    part.store(a.output);
}
