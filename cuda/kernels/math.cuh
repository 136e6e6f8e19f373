// The CPU's functions (core/src/cpu/simd/math.rs), operation for operation, so that the devices agree.
// The kernels are compiled with contraction off: a multiply-add is fused only where it says `fmaf`.
#pragma once
#include "common.cuh"

constexpr float WHOLE = 8388608.0f;
constexpr double LN_2 = 0.693147180559945309417;
constexpr double SELU_SCALE = 1.0507009873554805, SELU_ALPHA = 1.6732632423543772;

// Coefficients go from the highest power down.
template <class... Rest> INLINE float polynomial(float x, float sum, Rest... rest) {
    ((sum = fmaf(sum, x, rest)), ...);
    return sum;
}

// These two keep a NaN in `x`.
INLINE float at_least(float x, float bound) { return bound > x ? bound : x; }
INLINE float at_most(float x, float bound) { return bound < x ? bound : x; }

// And these in either operand.
INLINE float maximum(float a, float b) { return b == b ? at_least(a, b) : b; }
INLINE float minimum(float a, float b) { return b == b ? at_most(a, b) : b; }

INLINE float exponential(float x) {
    constexpr float LN_2_HIGH = 355.0f / 512.0f, LN_2_LOW = float(LN_2 - LN_2_HIGH), BIAS = WHOLE + 126.0f;
    x = at_most(at_least(x, -87.5f), 89.0f);
    float biased = fmaf(x, 1.44269504088896340736f, BIAS), n = biased - BIAS;
    float r = fmaf(n, -LN_2_LOW, fmaf(n, -LN_2_HIGH, x));
    float twice = polynomial(r, 0.0027852352f, 0.016726346f, 0.08333311f, 0.33333156f, 1.0f, 2.0f, 2.0f);
    return twice * __uint_as_float(__float_as_uint(biased) << 23);
}

INLINE float logarithm(float x) {
    if (!(x > 0.0f && x < infinity())) return x == 0.0f ? -infinity() : x < 0.0f ? __uint_as_float(0x7fc00000) : x;
    bool denormal = x < 1.17549435e-38f;
    u32 bits = __float_as_uint(denormal ? x * WHOLE : x);
    float half_to_one = __uint_as_float((bits & 0x7fffff) | 0x3f000000);
    bool low = half_to_one < 0.707106781186547524401f;
    float m = low ? half_to_one + half_to_one : half_to_one;
    float n = float(int(bits >> 23) - 126 - low - (denormal ? 23 : 0)), s = (m - 1.0f) / (m + 1.0f);
    return fmaf(n, float(LN_2), s * polynomial(s * s, 2.0f / 9.0f, 2.0f / 7.0f, 2.0f / 5.0f, 2.0f / 3.0f, 2.0f));
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE float hyperbolic_tangent(float x) {
    float size = fabsf(x), square = x * x;
    float far = copysignf(1.0f - 2.0f / (exponential(size + size) + 1.0f), x);
    float near = fmaf(x * square, polynomial(square, 0.017988741f, -0.053387105f, 0.13330476f, -0.3333331f), x);
    return size < 0.5f ? near : far;
}

INLINE float softplus(float x) {
    float small = exponential(-fabsf(x)), sum = 1.0f + small;
    return at_least(x, 0.0f) + (logarithm(sum) + (small - (sum - 1.0f)) / sum);
}

INLINE float elu(float x) { return x > 0.0f ? x : exponential(x) - 1.0f; }

INLINE float selu(float x) { return elu(x) * float(x > 0.0f ? SELU_SCALE : SELU_SCALE * SELU_ALPHA); }

// sqrt(2) * erfinv(x).
INLINE float normal_quantile(float x) {
    float w = -logarithm((1.0f - x) * (1.0f + x));
    if (w < 5.0f) {
        return x * polynomial(w - 2.5f, 5.037158e-7f, -4.487788e-6f, -6.4112846e-6f, 3.0719547e-4f, -1.772403e-3f,
                              -5.9057456e-3f, 0.34880218f, 2.1233132f);
    }
    return x * polynomial(sqrtf(w) - 3.0f, -1.7519305e-4f, 1.6181149e-3f, -4.855206e-3f, 8.207118e-3f,
                          -0.010883994f, 0.01333978f, 1.416589f, 4.0064344f);
}
