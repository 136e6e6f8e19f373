//! Chooses a GEMM's tile size, and into how many parts to split its depth (split-K).
//!
//! The choice minimises an estimate of cycles, from each kernel's instruction count and rough
//! latencies. It depends only on the shapes and the GPU, so a GEMM gives the same bits on every run
//! and with any epilogue.

use super::{Card, THREADS};

/// The shape of a kernel in `matmul.cu` or `tensor_cores.cu`.
pub struct Tile {
    pub name: &'static str,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// The shared memory of its buffers, and later of its staged results.
    pub buffer_bytes: usize,
    pub stage_bytes: usize,
    /// The blocks that a processor holds at once.
    resident: usize,
    /// The cycles for which one step along the depth keeps a processor busy.
    step_cycles: usize,
}

const fn tile(
    name: &'static str,
    [rows, columns, depth]: [usize; 3],
    resident: usize,
    step_cycles: usize,
) -> Tile {
    let buffer_bytes = 2 * depth * (rows + 4 + columns + 4) * 4;
    // Each thread stages 4x4 results, or two such blocks in the large tile.
    let staged_rows = if rows == 128 && columns == 128 {
        64
    } else {
        16 * THREADS / columns
    };
    Tile {
        name,
        rows,
        columns,
        depth,
        buffer_bytes,
        stage_bytes: staged_rows * (columns + 4) * 4,
        resident,
        step_cycles,
    }
}

const fn tensor_tile(name: &'static str, side: usize, resident: usize, step_cycles: usize) -> Tile {
    // Three stages of two tiles of `bfloat16`.
    let buffer_bytes = 3 * 2 * side * 32 * 2;
    let stage_bytes = 64 * (64 + 4) * 4;
    Tile {
        name,
        rows: side,
        columns: side,
        depth: 32,
        buffer_bytes,
        stage_bytes,
        resident,
        step_cycles,
    }
}

/// Only for aligned float32 operands whose depth is a whole number of its steps.
pub static LARGE: Tile = tile("large", [128, 128, 8], 2, 1150);
pub static MEDIUM: Tile = tile("medium", [64, 64, 32], 2, 1550);
pub static SMALL: Tile = tile("small", [32, 32, 32], 3, 480);
/// Only for matrices, of which the left one is not transposed.
pub static WIDE: Tile = tile("wide", [32, 128, 32], 2, 1500);
pub static NARROW: Tile = tile("narrow", [128, 16, 16], 3, 520);
pub static TENSOR_LARGE: Tile = tensor_tile("tensor_large", 128, 2, 600);
pub static TENSOR_MEDIUM: Tile = tensor_tile("tensor_medium", 64, 2, 300);

/// The latency of a load that misses the L1 cache, and the cost of one more launch.
const LOAD_CYCLES: usize = 600;
const LAUNCH_CYCLES: usize = 4000;

/// The cost of the epilogue for four results on each of a block's threads.
const FINISH_CYCLES: usize = 400;

/// The sizes of a batch of GEMMs.
#[derive(Clone, Copy)]
pub struct GemmSize {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

impl GemmSize {
    pub fn len(&self) -> usize {
        self.batch * self.rows * self.columns
    }
}

pub struct Tiling {
    pub tile: &'static Tile,
    pub parts: usize,
    pub part_depth: usize,
}

impl Tiling {
    pub fn best(card: Card, sizes: GemmSize, tiles: &[&'static Tile], may_split: bool) -> Self {
        let splits = |&tile: &&'static Tile| {
            let steps = sizes.depth.div_ceil(tile.depth).max(1);
            let whole = Self {
                tile,
                parts: 1,
                part_depth: steps * tile.depth,
            };
            // Splitting only pays while it fills idle processors, or evens out their last blocks. That also bounds its
            // scratch.
            let blocks = whole.blocks(sizes).max(1);
            let filling = move |each: usize| each * card.multiprocessors / blocks;
            let fewer = (1..=filling(1).max(1).ilog2()).map(move |halvings| filling(1) >> halvings);
            let counts = [1]
                .into_iter()
                .chain(fewer)
                .chain((1..=2 * tile.resident).map(filling));
            counts.map(move |parts| {
                let part_steps = steps.div_ceil(parts.clamp(1, if may_split { steps } else { 1 }));
                Self {
                    tile,
                    parts: steps.div_ceil(part_steps),
                    part_depth: part_steps * tile.depth,
                }
            })
        };
        tiles
            .iter()
            .flat_map(splits)
            .min_by_key(|tiling| tiling.cycles(card, sizes))
            .expect("there is always a tile")
    }

    pub fn blocks(&self, sizes: GemmSize) -> usize {
        sizes.batch
            * self.parts
            * sizes.rows.div_ceil(self.tile.rows)
            * sizes.columns.div_ceil(self.tile.columns)
    }

    fn cycles(&self, card: Card, sizes: GemmSize) -> usize {
        let tile = self.tile;
        let steps = self.part_depth / self.tile.depth;
        let finishes = (tile.rows.min(sizes.rows) * tile.columns).div_ceil(4 * THREADS);
        let each = self.blocks(sizes).div_ceil(card.multiprocessors);
        // A processor is bound either by its instructions or by waiting for loads.
        let busy = each * (steps * tile.step_cycles + finishes * FINISH_CYCLES);
        let waiting = each.div_ceil(tile.resident) * (steps + 1 + finishes) * LOAD_CYCLES;
        let summing = if self.parts > 1 {
            LAUNCH_CYCLES + self.parts * sizes.len() / (2 * card.multiprocessors)
        } else {
            0
        };
        busy.max(waiting) + busy.min(waiting) / 4 + summing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tile_suits_the_shape_and_only_thin_matmuls_are_split() {
        let choose = |rows, columns, depth| {
            let tiles = [&LARGE, &MEDIUM, &SMALL, &NARROW, &WIDE];
            let card = Card {
                multiprocessors: 132,
                has_tensor_cores: true,
            };
            let tiling = Tiling::best(
                card,
                GemmSize {
                    batch: 1,
                    rows,
                    columns,
                    depth,
                },
                &tiles,
                true,
            );
            (tiling.tile.name, tiling.parts > 1)
        };
        assert_eq!(choose(4096, 4096, 4096), ("large", false));
        assert_eq!(choose(131_072, 16, 144), ("narrow", false));
        assert_eq!(choose(64, 64, 128), ("small", false));
        assert_eq!(choose(32, 2048, 4800), ("wide", true));
        assert_eq!(choose(2048, 768, 3072), ("large", true));
        assert!(choose(144, 16, 131_072).1);
    }
}
