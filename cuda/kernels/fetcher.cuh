// Fetching tiles for the float32 matmul.
#pragma once
#include "operands.cuh"

// A block's tile of one operand, on its way from global to shared memory through registers, in quads of
// four inner neighbours. They stay as they were loaded, so nothing waits for them until they are stored.
//
// The tile is EXTENT by DEPTH. Neighbouring threads take RUN quads of a row before the next row.
// PLAIN promises that the access has no flags, and that the depth is a whole number of tiles.
template <class Operand, bool DEPTH_IS_INNER, u32 EXTENT, u32 DEPTH, u32 RUN, bool PLAIN> struct Fetcher {
    static constexpr u32 OUTERS = DEPTH_IS_INNER ? EXTENT : DEPTH, INNERS = DEPTH_IS_INNER ? DEPTH : EXTENT;
    static constexpr u32 QUADS = (EXTENT * DEPTH / 4 + THREADS - 1) / THREADS, ROWS_AT_ONCE = THREADS / RUN;
    // From one of a thread's quads to the next.
    static constexpr u32 OUTER_STEP = ROWS_AT_ONCE < OUTERS ? ROWS_AT_ONCE : 0;
    static constexpr u32 INNER_STEP = 4 * RUN * (ROWS_AT_ONCE / OUTERS);
    // A plain matrix needs no test and no index: just a pointer that moves on.
    static constexpr bool MARCHES = PLAIN && Operand::IS_STRIDED && QUADS == 1;
    static_assert(ROWS_AT_ONCE >= OUTERS || 4 * RUN == INNERS, "the threads must cover the tile");

    const Operand& operand;
    // Where this thread's first quad is along the tile's depth, and along the operand's other side.
    const u32 depth, origin;
    // The index that is not the depth is the same for every tile, so its share of a place is found once.
    typename Operand::Place fixed[QUADS];
    const float* cursor;
    uint4 quads[QUADS];

    INLINE Fetcher(const Operand& operand, u32 batch, u32 tile_origin, u32 k)
        : operand(operand), depth(DEPTH_IS_INNER ? first_inner() : first_outer()),
          origin(tile_origin + (DEPTH_IS_INNER ? first_outer() : first_inner())) {
        const u32 start = operand.start(batch);
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) {
            fixed[quad] = DEPTH_IS_INNER ? operand.outer(origin + quad * OUTER_STEP) : operand.inner(origin);
            fixed[quad].offset += start;
        }
        if constexpr (MARCHES) {
            // What lies past the edge only reaches results that are never stored, so anything will do.
            const Offset first = locate(k, 0, 0);
            cursor = static_cast<const float*>(operand.data) + (first.exists ? first.offset : start);
        }
    }

    // Whether this thread has quads: a tile may have fewer than the block has threads.
    INLINE bool is_busy() const { return EXTENT * DEPTH / 4 >= THREADS || depth < DEPTH; }

    static INLINE u32 first_outer() { return DEPTH_IS_INNER ? threadIdx.x / RUN % OUTERS : threadIdx.x / RUN; }
    static INLINE u32 first_inner() {
        return 4 * ((DEPTH_IS_INNER ? threadIdx.x / (RUN * OUTERS) * RUN : 0) + threadIdx.x % RUN);
    }

    INLINE u32 access() const { return PLAIN ? 0 : operand.access; }

    // Starts loading the next tile, which begins at depth `k`.
    INLINE void fetch(u32 k) {
        if (!is_busy()) return;
        if constexpr (MARCHES) {
            quads[0] = __ldg(reinterpret_cast<const uint4*>(cursor));
            cursor += DEPTH_IS_INNER ? DEPTH : DEPTH * u64(operand.stride);
        } else if (!(access() & AS_BFLOAT16)) {
            access() & SINGLY ? fetch_singly<u32>(k) : fetch_whole<u32>(k);
        } else {
            access() & SINGLY ? fetch_singly<u16>(k) : fetch_whole<u16>(k);
        }
    }

    INLINE Offset locate(u32 k, u32 quad, u32 element) const {
        if (DEPTH_IS_INNER) return operand.locate(fixed[quad], operand.inner(k + depth + quad * INNER_STEP + element));
        const auto inner = element ? operand.further(fixed[quad], origin, element) : fixed[quad];
        return operand.locate(operand.outer(k + depth + quad * OUTER_STEP), inner);
    }

    template <class Bits> INLINE void fetch_whole(u32 k) {
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) {
            const Offset at = locate(k, quad, 0);
            const Bits* from = static_cast<const Bits*>(operand.data) + at.offset;
            if constexpr (sizeof(Bits) == 4) {
                quads[quad] = at.exists ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4();
            } else {
                const uint2 pairs = at.exists ? __ldg(reinterpret_cast<const uint2*>(from)) : uint2();
                quads[quad] = make_uint4(pairs.x, pairs.y, 0, 0);
            }
        }
    }

    template <class Bits> INLINE void fetch_singly(u32 k) {
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) {
            auto one = [&](u32 element) -> u32 {
                const Offset at = locate(k, quad, element);
                return at.exists ? __ldg(static_cast<const Bits*>(operand.data) + at.offset) : 0;
            };
            quads[quad] = make_uint4(one(0), one(1), one(2), one(3));
        }
    }
};
