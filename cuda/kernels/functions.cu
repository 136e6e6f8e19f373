// The pieces of generated kernels: each elementwise function, and the conversions to and from each type.
// None is ever called. ../src/ptx/fusion.rs copies their PTX into the kernels that it writes.
#include "functions.cuh"
#include "math.cuh"

#define DEFINE(name, of_floats, of_integers) \
    PIECE float apply_##name(float x, float y) { return of_floats; }
FUNCTIONS(DEFINE)

PIECE float apply_SELECT(float x, float y, float z) { return x != 0.0f ? y : z; }

// An element's bits are the low ones of a word.
PIECE float from_BOOL(u32 bits) { return bits; }
PIECE float from_U8(u32 bits) { return bits; }
PIECE float from_I32(u32 bits) { return int(bits); }
PIECE float from_F16(u32 bits) { return Half{u16(bits)}; }
PIECE float from_BF16(u32 bits) { return BFloat{u16(bits)}; }

PIECE u32 to_BOOL(float value) { return value != 0.0f; }
PIECE u32 to_U8(float value) { return narrow_to_byte(value); }
PIECE u32 to_I32(float value) { return __float2int_rz(value); }
PIECE u32 to_F16(float value) { return narrow_to_half(value); }
PIECE u32 to_BF16(float value) { return narrow_to_bfloat(value).bits; }
