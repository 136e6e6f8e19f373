// Softmax over rows, alone or with cross-entropy and its derivative. `span` threads share a row.
#include "fault.cuh"
#include "math.cuh"

enum Mode : u32 { PLAIN, LOGARITHM, DENSE_LOSS, SPARSE_LOSS };

struct SoftmaxArgs {
    const float* logits;
    // The labels, or just the address of dense targets.
    Indices targets;
    float *results, *losses;
    u64 rows;
    u32 classes, span, mode;
};

KERNEL(softmax, THREADS, 4, SoftmaxArgs) {
    const u64 row = u64(blockIdx.x) * (THREADS / a.span) + threadIdx.x / a.span;
    const u32 member = threadIdx.x & (a.span - 1), classes = row < a.rows ? a.classes : 0;
    const float* logits = a.logits + row * classes;
    float* results = a.results + row * classes;
    auto for_each_class = [&](auto body) {
#pragma unroll 4
        for (u32 i = member; i < classes; i += a.span) body(i, __ldg(logits + i));
    };
    const i64 label = a.mode == SPARSE_LOSS && member < classes ? a.targets.get(row) : -1;

    float top = -infinity(), total = 0.0f;
    for_each_class([&](u32, float logit) { top = fmaxf(top, logit); });
    top = combine_across(top, 1, a.span, [](float p, float q) { return fmaxf(p, q); });
    for_each_class([&](u32, float logit) { total += exponential(logit - top); });
    total = sum_across(total, 1, a.span);
    const float log_total = logarithm(total);
    auto surprise = [&](float logit) { return log_total - (logit - top); };

    if (a.mode == LOGARITHM) {
        for_each_class([&](u32 i, float logit) { results[i] = -surprise(logit); });
    } else if (a.mode == DENSE_LOSS) {
        const float* targets = static_cast<const float*>(a.targets.data) + row * classes;
        float mass = 0.0f, loss = 0.0f;
        for_each_class([&](u32 i, float logit) {
            const float target = __ldg(targets + i);
            mass += target;
            // A class that cannot be right costs nothing, even if its logit is minus infinity.
            if (target != 0.0f) loss += target * surprise(logit);
        });
        const float scale = sum_across(mass, 1, a.span) / total;
        loss = sum_across(loss, 1, a.span);
        for_each_class([&](u32 i, float logit) { results[i] = exponential(logit - top) * scale - __ldg(targets + i); });
        if (member == 0 && classes > 0) a.losses[row] = loss;
    } else {
        for_each_class([&](u32 i, float logit) { results[i] = exponential(logit - top) / total - float(i == label); });
        if (a.mode == SPARSE_LOSS && member == 0 && classes > 0) a.losses[row] = label < 0 ? 0.0f : surprise(logits[label]);
    }
}
