//! How a matmul is divided into tasks for threads, and those into pieces that stay in cache.
//!
//! ```text
//!                                    B   block_columns
//!                                    +----+======+----+
//!                                    |    |block |    |  depth block 0
//!                                    +----+======+----+
//!                                    |    |      |    |  depth block 1
//!                                    +----+------+----+
//!               A    depth           C
//!            /  +======+------+      +----+======+----+
//!           |   | band |      |      |    | band |    |  \
//!    chunk <    +======+      |      |    +======+    |   |
//!           |   | band |      |      |    | band |    |    > task
//!            \  +------+------+      |    +------+    |   |
//!    chunk      |      |      |      |    |      |    |  /
//!               +------+------+      +----+------+----+
//! ```
//!
//! A task is one block of C's columns over one part of its rows. It runs as:
//!
//! ```text
//! for each chunk of rows               its results stay in L2 across the depth blocks
//!     for each depth block             a "piece": pack this block of B once
//!         for each band of the chunk   multiply, and after the last block run the epilogue
//! ```

use core::ops::Range;

use super::{
    panel::{self, TILE_ROWS},
    prefetch::L2_FLOATS,
};
use crate::cpu::{
    Isa,
    machine::{balanced, portion},
    mixed_precision::FloatFormat,
};

/// The most depth that is summed in registers. It fixes the order of the additions, and so the
/// rounding.
pub(super) const MAX_DEPTH: usize = 320;

/// The floats in a packed block of B, and in a chunk of results: a quarter of an L2 cache.
pub(super) const BLOCK_FLOATS: usize = if cfg!(target_os = "none") {
    1 << 10
} else {
    1 << 15
};

/// From this size in all three dimensions it pays to pack both operands, so the matrixmultiply
/// crate takes over.
pub(super) const LARGE_SIDE: usize = 1536;

/// Up to this many rows, a packed block of B is reused too little to be worth enlarging.
pub(super) const FEW_ROWS: usize = 16 * TILE_ROWS;

/// A result of this size goes to main memory.
const LARGE_RESULT_FLOATS: usize = 8 * L2_FLOATS;

/// With fewer rows than this for each worker, the columns are shared out instead.
const MIN_ROWS_PER_WORKER: usize = 4 * TILE_ROWS;

/// With fewer panels than this for each worker, the columns are not shared out by choice.
const MIN_PANELS_PER_WORKER: usize = 2;

/// The panels in one strip of the epilogue's interpreter.
const STRIP_PANELS: usize = 4;

/// With this many matrices for each worker, they are shared out whole.
const MIN_MATRICES_PER_WORKER: usize = 4;

/// How many nearly equal blocks a sum is made in.
pub(super) fn depth_blocks(depth: usize) -> usize {
    depth.div_ceil(MAX_DEPTH).max(1)
}

#[derive(Clone, Copy)]
pub(super) struct GemmSize {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

impl GemmSize {
    fn is_large(self) -> bool {
        self.rows.min(self.columns).min(self.depth) >= LARGE_SIDE
    }

    /// How many times [`BLOCK_FLOATS`] a block of B may be.
    pub fn block_factor(self) -> usize {
        if self.is_large() {
            8
        } else if self.depth <= FEW_ROWS && self.rows * self.columns >= LARGE_RESULT_FLOATS {
            // Writing the results costs more than computing them, and main memory is much faster
            // with long runs than with short ones. Any more, and the block would not stay in L2.
            3
        } else if self.rows > FEW_ROWS {
            2
        } else {
            1
        }
    }

    /// With 512-bit vectors our own kernel is the faster at every size.
    pub fn suits_matrixmultiply(self, isa: Isa) -> bool {
        isa == Isa::Portable || self.is_large() && isa.lanes() < 16
    }
}

/// The sizes of the tasks, chunks, bands and blocks of one matmul. See the diagram above.
pub(super) struct Tiling {
    pub size: GemmSize,
    pub by_matrixmultiply: bool,
    pub depth_blocks: usize,
    pub block_columns: usize,
    pub chunk_rows: usize,
    pub band_rows: usize,
    /// The rows are divided among teams of workers, and each team's rows into parts. Consecutive
    /// tasks go through a team's parts and then its column blocks, so a worker keeps to its own
    /// rows and seldom packs a block twice.
    pub teams: usize,
    pub column_blocks: usize,
    pub parts: usize,
}

/// A chunk of rows by a block of B.
#[derive(Clone)]
pub(super) struct Piece {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depth: Range<usize>,
}

impl Piece {
    /// The corner and the size of its block of B.
    pub fn block_of_b(&self) -> ([usize; 2], [usize; 2]) {
        (
            [self.depth.start, self.columns.start],
            [self.depth.len(), self.columns.len()],
        )
    }
}

impl Tiling {
    /// Only the split of the depth affects rounding, and it does not depend on the number of
    /// threads. The epilogue's interpreter, if it `is_interpreted`, is fastest on whole strips.
    pub fn new(
        isa: Isa,
        size: GemmSize,
        formats: [FloatFormat; 2],
        workers: usize,
        cycles: usize,
        is_interpreted: bool,
    ) -> Self {
        let GemmSize {
            batch,
            rows,
            columns,
            depth,
        } = size;
        let by_matrixmultiply = size.suits_matrixmultiply(isa);
        let width = panel::width(isa);
        let depth_blocks = depth_blocks(depth);
        let block_depth = depth.div_ceil(depth_blocks).max(1);
        let repacks = depth_blocks > 1;
        let block = BLOCK_FLOATS * size.block_factor();
        let wanted = balanced(workers, cycles).div_ceil(batch);

        // Splitting by rows makes every worker read all of B. For a small B that is still better
        // than splitting by columns, where cores that write parts of the same rows prefetch each
        // other's cache lines.
        let needs_columns = rows <= FEW_ROWS.max(columns.min(depth) / 2)
            && depth * columns >= L2_FLOATS
            || rows < MIN_ROWS_PER_WORKER * workers;
        // But if A is at most half of B, less has to come from other cores' caches by columns.
        let is_flat = !needs_columns
            && !is_interpreted
            && batch == 1
            && workers > 1
            && rows <= FEW_ROWS.min(columns / 2)
            && columns >= MIN_PANELS_PER_WORKER * width * workers;
        let by_columns = needs_columns || is_flat;
        let grain = if is_flat { width } else { STRIP_PANELS * width };
        let mut column_blocks = columns.div_ceil((block / block_depth).max(width));
        if by_columns {
            column_blocks = column_blocks.max(wanted.min(columns.div_ceil(grain)));
            if column_blocks > workers {
                column_blocks = column_blocks.next_multiple_of(workers);
            }
        }
        let grain = if column_blocks > 1 { grain } else { width };
        let block_columns = columns.div_ceil(column_blocks).next_multiple_of(grain);
        let column_blocks = columns.div_ceil(block_columns);

        // A short band leaves its results in cache for the epilogue. A tall one reuses each panel
        // of B more.
        let band = if repacks {
            2 * BLOCK_FLOATS
        } else {
            BLOCK_FLOATS / 2
        };
        let band_tiles = (band / (block_depth + block_columns) / TILE_ROWS).max(1);
        let chunk_tiles = match repacks || by_matrixmultiply {
            true if formats[0].is_bf16 || !repacks => {
                block / block_columns.max(block_depth) / TILE_ROWS
            }
            true => block / block_columns / TILE_ROWS,
            false => band_tiles,
        }
        .max(1);
        let enough_teams = match by_columns {
            true => workers.div_ceil(batch * column_blocks),
            false if batch >= MIN_MATRICES_PER_WORKER * workers => 1,
            false => workers.div_ceil(batch),
        };
        let teams = enough_teams.min(rows.div_ceil(TILE_ROWS));
        let tiles = rows.div_ceil(teams).div_ceil(TILE_ROWS);
        let parts = match repacks {
            true => tiles.div_ceil(chunk_tiles),
            false if by_columns && teams == 1 => 1,
            false => wanted.div_ceil(teams * column_blocks).min(tiles),
        };
        let chunk_rows = TILE_ROWS * chunk_tiles.min(tiles.div_ceil(parts));
        // matrixmultiply splits the depth itself, unless `bfloat16` blocks must be converted for
        // it.
        let is_whole = by_matrixmultiply && !formats[0].is_bf16 && !formats[1].is_bf16;
        Self {
            size,
            by_matrixmultiply,
            depth_blocks: if is_whole { 1 } else { depth_blocks },
            block_columns,
            chunk_rows,
            band_rows: if by_matrixmultiply {
                chunk_rows
            } else {
                chunk_rows.min(band_tiles * TILE_ROWS)
            },
            teams,
            column_blocks,
            parts,
        }
    }

    /// Whether our own microkernel has each result whole in a register. Sums that are not complete cannot wait in the
    /// output, which may be an input of the epilogue.
    pub fn sums_at_once(&self) -> bool {
        self.depth_blocks == 1 && !self.by_matrixmultiply
    }

    pub fn tasks(&self) -> usize {
        self.size.batch * self.teams * self.column_blocks * self.parts
    }

    pub fn batch_of(&self, task: usize) -> usize {
        task / (self.teams * self.column_blocks * self.parts)
    }

    pub fn pieces(&self, task: usize) -> impl Iterator<Item = Piece> {
        let rest = task / self.parts;
        let part = task % self.parts;
        let first_column = rest % self.column_blocks * self.block_columns;
        let team = rest / self.column_blocks % self.teams;
        // Equal shares match how the kernels before and after divide the same rows, so those stay
        // in the same worker's cache.
        let of_team = portion(self.size.rows, self.teams, team);
        let tiles = portion(of_team.len().div_ceil(TILE_ROWS), self.parts, part);
        let [start, end] =
            [tiles.start, tiles.end].map(|tile| of_team.end.min(of_team.start + tile * TILE_ROWS));
        (start..end)
            .step_by(self.chunk_rows)
            .flat_map(move |first_row| {
                (0..self.depth_blocks).map(move |index| Piece {
                    rows: first_row..end.min(first_row + self.chunk_rows),
                    columns: first_column..self.size.columns.min(first_column + self.block_columns),
                    depth: portion(self.size.depth, self.depth_blocks, index),
                })
            })
    }
}
