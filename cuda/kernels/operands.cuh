// The operands of a matmul.
//
// Each reads as a matrix [outer, inner] whose inner index runs along memory, and which is zero beyond
// its edges. A convolution is the product of such matrices, though its patches are never written out.
#pragma once
#include "common.cuh"

// How an operand is read. With no flag it is float32, in aligned vectors.
enum Access : u32 { SINGLY = 1, AS_BFLOAT16 = 2, ROUNDED_TO_BFLOAT16 = 4 };

// What one index contributes to an element's place.
struct Offset {
    u32 offset;
    bool exists;
};

INLINE Offset joined(Offset outer, Offset inner) {
    return {outer.offset + inner.offset, outer.exists && inner.exists};
}

struct Matrix {
    const void* data;
    u32 access, outers, inners, stride;
    // Which matrix each product of a batch reads.
    Broadcast batches;

    using Place = Offset;
    static constexpr bool IS_STRIDED = true;
    INLINE u32 start(u32 batch) const { return batches.source(batch) * outers * stride; }
    INLINE Place outer(u32 i) const { return {i * stride, i < outers}; }
    INLINE Place inner(u32 i) const { return {i, i < inners}; }
    // The inner place `by` after `i`, whose place is `place`.
    INLINE Place further(Place place, u32 i, u32 by) const { return {place.offset + by, i + by < inners}; }
    INLINE Offset locate(Place outer, Place inner) const { return joined(outer, inner); }
    // As the left operand: where a row of the results starts.
    INLINE u32 result_row(u32 row, u32 columns) const { return row * columns; }
};

// Evenly spaced taps of a convolution's kernel [down, across, channels, filters], as [channels, taps * filters].
struct Filters {
    const void* data;
    u32 access, channels, inners, step_down, step_across;
    Divisor filters, taps_across;

    using Place = Offset;
    static constexpr bool IS_STRIDED = false;
    INLINE u32 start(u32) const { return 0; }
    INLINE Place outer(u32 i) const { return {i * u32(filters.value), i < channels}; }
    INLINE Place inner(u32 i) const {
        u32 y = i, filter = filters.split(y), x = taps_across.split(y);
        return {y * step_down + x * step_across + filter, i < inners};
    }
    INLINE Place further(Place, u32 i, u32 by) const { return inner(i + by); }
    INLINE Offset locate(Place outer, Place inner) const { return joined(outer, inner); }
};

// One axis of the patches. Position p's tap t reads pixel first + p * step + t * reach, if that is
// below `limit`. The arithmetic wraps, so negative sums are above it.
struct PatchAxis {
    Divisor positions;
    u32 first, step, reach, limit;
};

// Images as [window positions, taps * channels].
struct Patches {
    const void* data;
    u32 access, outers, inners, image_size, row_size;
    Divisor channels, taps_across;
    PatchAxis down, across;

    struct Place {
        u32 offset, y, x;
        bool exists;
    };
    static constexpr bool IS_STRIDED = false;
    INLINE u32 start(u32) const { return 0; }

    INLINE Place outer(u32 i) const {
        u32 image = i, x = across.positions.split(image), y = down.positions.split(image);
        return {image * image_size, down.first + y * down.step, across.first + x * across.step, i < outers};
    }

    INLINE Place inner(u32 i) const {
        u32 y = i, channel = channels.split(y), x = taps_across.split(y);
        return {channel, y * down.reach, x * across.reach, i < inners};
    }

    INLINE Place further(Place, u32 i, u32 by) const { return inner(i + by); }

    INLINE Offset locate(Place outer, Place inner) const {
        u32 y = outer.y + inner.y, x = outer.x + inner.x;
        bool exists = outer.exists && inner.exists && y < down.limit && x < across.limit;
        return {outer.offset + y * row_size + x * u32(channels.value) + inner.offset, exists};
    }

    INLINE u32 result_row(u32 row, u32 columns) const { return row * columns; }
};

// The input gradient of a strided convolution is computed a phase at a time: for the pixels that are a stride
// apart, which all meet the same taps. Their results are as far apart.
struct PhasePatches : Patches {
    u32 first_result, image_step, step_down, step_across;

    INLINE u32 result_row(u32 row, u32) const {
        u32 image = row, x = across.positions.split(image), y = down.positions.split(image);
        return first_result + image * image_step + y * step_down + x * step_across;
    }
};
