// The arithmetic of each elementwise function, a row for each, in the order of the engine's table.
// ../src/kernels/fused.rs fails to compile unless the two agree.
//
// A row has the function's name, its float32 form in terms of x and y, and its int32 form, which is
// 0 for a function that never gives integers. An INLINED function becomes a case of the interpreter,
// and the CALLED ones share one function, which keeps the interpreter's registers few.
#pragma once

#define UNARY_FUNCTIONS(INLINED, CALLED) \
    INLINED(NEG, -x, -x) \
    INLINED(ABS, fabsf(x), x < 0 ? -x : x) \
    INLINED(SIGN, fabsf(x) > 0.0f ? copysignf(1.0f, x) : x, (x > 0) - (x < 0)) \
    INLINED(SQUARE, x * x, x * x) \
    INLINED(SQRT, sqrtf(x), 0) \
    INLINED(EXP, exponential(x), 0) \
    CALLED(LOG, logarithm(x), 0) \
    CALLED(SIN, sinf(x), 0) \
    CALLED(COS, cosf(x), 0) \
    CALLED(ERF, erff(x), 0) \
    INLINED(FLOOR, floorf(x), x) \
    INLINED(ROUND, rintf(x), x) \
    INLINED(RELU, at_least(x, 0.0f), x > 0 ? x : 0) \
    INLINED(ELU, elu(x), 0) \
    INLINED(SELU, selu(x), 0) \
    INLINED(SIGMOID, sigmoid(x), 0) \
    INLINED(TANH, hyperbolic_tangent(x), 0) \
    CALLED(SOFTPLUS, softplus(x), 0)

#define BINARY_FUNCTIONS(INLINED, CALLED) \
    INLINED(ADD, x + y, x + y) \
    INLINED(SUB, x - y, x - y) \
    INLINED(MUL, x * y, x * y) \
    INLINED(DIV, x / y, 0) \
    CALLED(POW, y == 2.0f ? x * x : powf(x, y), integer_power(x, y)) \
    INLINED(MAXIMUM, maximum(x, y), x > y ? x : y) \
    INLINED(MINIMUM, minimum(x, y), x < y ? x : y) \
    INLINED(EQUAL, x == y, x == y) \
    INLINED(NOT_EQUAL, x != y, x != y) \
    INLINED(LESS, x < y, x < y) \
    INLINED(LESS_EQUAL, x <= y, x <= y) \
    INLINED(GREATER, x > y, x > y) \
    INLINED(GREATER_EQUAL, x >= y, x >= y)

#define FUNCTIONS(INLINED, CALLED) UNARY_FUNCTIONS(INLINED, CALLED) BINARY_FUNCTIONS(INLINED, CALLED)
#define SKIP(name, of_floats, of_integers)
