// The arithmetic of each elementwise function, a row for each, in the order of the engine's table.
// ../src/kernels/fused.rs fails to compile unless the two agree.
//
// A row has the function's name, its float32 form in terms of x and y, and its int32 form, which is
// 0 for a function that never gives integers.
#pragma once

#define UNARY_FUNCTIONS(ROW) \
    ROW(NEG, -x, -x) \
    ROW(ABS, fabsf(x), x < 0 ? -x : x) \
    ROW(SIGN, fabsf(x) > 0.0f ? copysignf(1.0f, x) : x, (x > 0) - (x < 0)) \
    ROW(SQUARE, x * x, x * x) \
    ROW(SQRT, sqrtf(x), 0) \
    ROW(EXP, exponential(x), 0) \
    ROW(LOG, logarithm(x), 0) \
    ROW(SIN, sinf(x), 0) \
    ROW(COS, cosf(x), 0) \
    ROW(ERF, erff(x), 0) \
    ROW(FLOOR, floorf(x), x) \
    ROW(ROUND, rintf(x), x) \
    ROW(RELU, at_least(x, 0.0f), x > 0 ? x : 0) \
    ROW(ELU, elu(x), 0) \
    ROW(SELU, selu(x), 0) \
    ROW(SIGMOID, sigmoid(x), 0) \
    ROW(TANH, hyperbolic_tangent(x), 0) \
    ROW(SOFTPLUS, softplus(x), 0)

#define BINARY_FUNCTIONS(ROW) \
    ROW(ADD, x + y, x + y) \
    ROW(SUB, x - y, x - y) \
    ROW(MUL, x * y, x * y) \
    ROW(DIV, x / y, 0) \
    ROW(POW, y == 2.0f ? x * x : powf(x, y), integer_power(x, y)) \
    ROW(MAXIMUM, maximum(x, y), x > y ? x : y) \
    ROW(MINIMUM, minimum(x, y), x < y ? x : y) \
    ROW(EQUAL, x == y, x == y) \
    ROW(NOT_EQUAL, x != y, x != y) \
    ROW(LESS, x < y, x < y) \
    ROW(LESS_EQUAL, x <= y, x <= y) \
    ROW(GREATER, x > y, x > y) \
    ROW(GREATER_EQUAL, x >= y, x >= y)

#define FUNCTIONS(ROW) UNARY_FUNCTIONS(ROW) BINARY_FUNCTIONS(ROW)
