//! The GEMM microkernel under matmul, convolution and the recurrent layers, and the packing of B.
//!
//! B is packed into panels that are two vectors wide. The kernel keeps a tile of C, six rows by
//! one panel, in twelve registers. Each step of the depth broadcasts one element from each row of
//! A and multiplies it by one row of the panel:
//!
//! ```text
//!        A, read in place         panel of B       tile of C
//!        run 0     run 1          +---+---+        +---+---+
//!    6  [. . x .] [. . .]    *    | v | v |   ->   | v | v |  6 rows
//!  rows [. . x .] [. . .]         |  ...  |        |  ...  |
//!                                 +---+---+        +---+---+
//! ```
//!
//! A is never packed. It is read through strides and a list of [`Run`]s, so that a convolution can
//! use the lines of its window as the depth without copying them.

use super::prefetch::Prefetcher;
use crate::cpu::{
    Isa,
    fused::{InRegisters, for_each_kind},
    simd::{MAX_LANES, Vector, opaque, prefetch},
};

/// The rows of C that the microkernel keeps in registers.
pub(crate) const TILE_ROWS: usize = 6;

/// The rows of a tile that is one wide vector across, where six sums could not keep the multipliers busy. Each needs a
/// register for its address, so there cannot be twelve.
const TALL_ROWS: usize = 10;

/// The same, for when that divides the rows better.
const MEDIUM_ROWS: usize = 8;

/// The columns in a panel.
pub(in crate::cpu) fn width(isa: Isa) -> usize {
    2 * isa.lanes()
}

/// A number of rows that makes one tile of a GEMM with this many columns.
pub(in crate::cpu) fn tile_height(isa: Isa, columns: usize) -> usize {
    if isa.lanes() == 16 && columns <= isa.lanes() {
        MEDIUM_ROWS
    } else {
        TILE_ROWS
    }
}

/// A contiguous piece of the depth: `len` steps, starting at offset `a` in each row of A and at
/// offset `b` in the panel of B.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Run {
    pub a: usize,
    pub b: usize,
    pub len: usize,
}

/// A matrix of floats, anywhere in memory.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Matrix {
    pub first: *const f32,
    pub row_step: usize,
    pub column_step: usize,
}

impl Matrix {
    pub fn transposed(self) -> Self {
        Self {
            row_step: self.column_step,
            column_step: self.row_step,
            ..self
        }
    }
}

/// The rows of A and of C, as `groups` groups of `per_group` rows. A matrix is one group. In a
/// convolution a row is a pixel, and a group is a line of the image. Steps are `[between groups,
/// between rows]`.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Rows {
    pub groups: usize,
    pub per_group: usize,
    pub a: *const f32,
    pub a_steps: [usize; 2],
    pub c: *mut f32,
    pub c_steps: [usize; 2],
}

/// A matrix multiplication `C = A * B`, described by B and the depth. [`Rows`] supplies A and C.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Gemm<'a> {
    pub runs: &'a [Run],
    /// How far A and B move with each step of the sum.
    pub a_step: usize,
    pub b_step: usize,
    /// Each row of a panel must be readable in whole vectors.
    pub b: *const f32,
    pub panel_step: usize,
    /// Whether the rows of a panel are too far apart to stay in the L1 cache, so that taller tiles pay.
    pub is_b_spread: bool,
    pub columns: usize,
    /// Whether to add to C, rather than replace it.
    pub accumulate: bool,
    /// Whether each float of A and B is a [pair](crate::cpu::pairs) of `bfloat16`, which the processor must have.
    pub in_pairs: bool,
    /// The row-major source of B, if its full panels are not packed yet. The first tile of each
    /// panel then packs it into `b` while reading it, which is free because the multiplications
    /// leave time for the stores. This needs at least `TILE_ROWS` rows, and consecutive runs.
    pub unpacked: Option<Matrix>,
    /// What is done to the sums before they are stored. Unless it is nothing, C must be in the kernel's output.
    pub finish: InRegisters,
}

impl<'a> Gemm<'a> {
    /// A GEMM whose B was laid out by [`pack`] with `depth` rows.
    pub fn packed(isa: Isa, runs: &'a [Run], b: *const f32, depth: usize, columns: usize) -> Self {
        Self {
            runs,
            a_step: 1,
            b_step: width(isa),
            b,
            panel_step: depth * width(isa),
            is_b_spread: false,
            columns,
            accumulate: false,
            in_pairs: false,
            unpacked: None,
            finish: InRegisters::Nothing,
        }
    }

    /// # Safety
    /// Every element of A, B and C that the steps and runs reach must be valid, and no other thread
    /// may use those of C.
    pub unsafe fn run(&self, isa: Isa, rows: &Rows) {
        // SAFETY: `run_with` requires the same as this function.
        unsafe { self.run_with(isa, rows, &mut Prefetcher::default()) }
    }

    /// # Safety
    /// As for [`run`](Self::run). If B is `unpacked`, `b` must be writable too.
    pub unsafe fn run_with(&self, isa: Isa, rows: &Rows, prefetcher: &mut Prefetcher) {
        if !prefetcher.is_empty() {
            // Rounded down, so that the queue is sure to be empty by the end.
            let tiles = (rows.groups * rows.per_group / tile_height(isa, self.columns)).max(1)
                * self.columns.div_ceil(width(isa));
            prefetcher.spread_over(tiles * self.runs.len());
        }
        // SAFETY: these require the same as this function.
        unsafe {
            if self.in_pairs {
                // Only the widest vectors have pairs, and this spares the others a copy of the code.
                dispatch!(isa, V => if V::LANES == 16 { self.panels::<V, true>(rows, prefetcher) });
            } else {
                dispatch!(isa, V => self.panels::<V, false>(rows, prefetcher));
            }
        }
    }

    /// # Safety
    /// As for [`run_with`](Self::run_with).
    #[inline(always)]
    unsafe fn panels<V: Vector, const PAIRS: bool>(
        &self,
        rows: &Rows,
        prefetcher: &mut Prefetcher,
    ) {
        for (panel, first) in (0..self.columns).step_by(2 * V::LANES).enumerate() {
            // SAFETY: each panel starts below `columns`, so it and its columns of C are among those
            // that the caller guarantees. Only full panels are packed on the way.
            unsafe {
                let b = self.b.add(panel * self.panel_step);
                let columns = self.columns - first;
                let rows = Rows {
                    c: rows.c.add(first),
                    ..*rows
                };
                let left = rows.groups * rows.per_group;
                let mut cursor = RowCursor {
                    rows,
                    left,
                    index: 0,
                    first_column: first,
                };
                if let Some(from) = self.unpacked.filter(|_| columns >= 2 * V::LANES) {
                    let from = Some(Matrix {
                        first: from.first.wrapping_add(first),
                        ..from
                    });
                    self.tile::<V, PAIRS, TILE_ROWS, 2>(b, from, columns, &mut cursor, prefetcher);
                }
                if columns > V::LANES {
                    self.panel::<V, PAIRS, 2>(b, columns, cursor, prefetcher)
                } else {
                    self.panel::<V, PAIRS, 1>(b, columns, cursor, prefetcher)
                }
            }
        }
    }

    /// # Safety
    /// `b` must point to one packed panel. The rows left in `cursor` must be valid in A along the
    /// runs, and in C for this panel's columns, which no other thread may use.
    #[inline(always)]
    unsafe fn panel<V: Vector, const PAIRS: bool, const VECTORS: usize>(
        &self,
        b: *const f32,
        columns: usize,
        mut cursor: RowCursor,
        prefetcher: &mut Prefetcher,
    ) {
        let is_tall = VECTORS == 1 && V::LANES == 16;
        let suits_medium = cursor.rows.per_group.is_multiple_of(MEDIUM_ROWS);
        while cursor.left > 0 {
            // SAFETY: a tile takes only rows that are left in `cursor`, and the panel is the
            // caller's.
            unsafe {
                match cursor.left {
                    9.. if is_tall && !suits_medium => self.tile::<V, PAIRS, TALL_ROWS, 1>(
                        b,
                        None,
                        columns,
                        &mut cursor,
                        prefetcher,
                    ),
                    7.. if is_tall => self.tile::<V, PAIRS, MEDIUM_ROWS, 1>(
                        b,
                        None,
                        columns,
                        &mut cursor,
                        prefetcher,
                    ),
                    _ if self.takes_medium::<V>(cursor.left) => self
                        .tile::<V, PAIRS, MEDIUM_ROWS, VECTORS>(
                            b,
                            None,
                            columns,
                            &mut cursor,
                            prefetcher,
                        ),
                    1 | 2 => {
                        self.tile::<V, PAIRS, 2, VECTORS>(b, None, columns, &mut cursor, prefetcher)
                    }
                    // A tile of two rows cannot keep the multipliers busy, so otherwise eight rows are done
                    // as 4 + 4, not 6 + 2.
                    3 | 4 | 7 | 8 => {
                        self.tile::<V, PAIRS, 4, VECTORS>(b, None, columns, &mut cursor, prefetcher)
                    }
                    _ => self.tile::<V, PAIRS, TILE_ROWS, VECTORS>(
                        b,
                        None,
                        columns,
                        &mut cursor,
                        prefetcher,
                    ),
                }
            }
        }
    }

    /// Whether the next tile has [`MEDIUM_ROWS`], when this many are `left`. Wide vectors have the registers for it,
    /// and it is quicker than twice four.
    #[inline(always)]
    fn takes_medium<V: Vector>(&self, left: usize) -> bool {
        V::LANES == 16
            && (matches!(left, 7 | 8 | 15 | 16)
                || self.is_b_spread && left.is_multiple_of(MEDIUM_ROWS))
    }

    /// # Safety
    /// As for [`panel`](Self::panel). If B is still `unpacked`, it must have a full panel of
    /// columns, and `b` must be writable by this thread alone.
    #[inline(always)]
    unsafe fn tile<V: Vector, const PAIRS: bool, const ROWS: usize, const VECTORS: usize>(
        &self,
        b: *const f32,
        mut unpacked: Option<Matrix>,
        columns: usize,
        cursor: &mut RowCursor,
        prefetcher: &mut Prefetcher,
    ) {
        let (a, c) = cursor.take::<ROWS>();
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        // SAFETY: the loads follow the runs through A and the panel, which the caller guarantees.
        // Spare rows repeat the last real one, and C is clipped to `columns`.
        unsafe {
            for run in self.runs {
                if prefetcher.lines_per_issue > 0 {
                    prefetcher.issue();
                }
                let mut offset = run.a;
                let mut b = b.add(run.b);
                for _ in 0..run.len {
                    let mut row = [V::splat(0.0); VECTORS];
                    for j in 0..VECTORS {
                        row[j] = V::load(unpacked.map_or(b, |from| from.first).add(j * V::LANES));
                        if unpacked.is_some() {
                            row[j].store(b.add(j * V::LANES).cast_mut());
                        }
                    }
                    if let Some(from) = &mut unpacked {
                        from.first = from.first.wrapping_add(from.row_step);
                    }
                    for i in 0..ROWS {
                        let factor = V::splat(*a[i].add(offset));
                        for j in 0..VECTORS {
                            sums[i][j] = if PAIRS {
                                factor.dot_pairs(row[j], sums[i][j])
                            } else {
                                factor.mul_add(row[j], sums[i][j])
                            };
                        }
                    }
                    offset = opaque(offset + self.a_step);
                    b = b.wrapping_add(self.b_step);
                }
            }
            // `sums` is only ever indexed by constants. One computed index would move it from
            // registers to memory.
            macro_rules! each_sum {
                (|$i:ident, $j:ident| $body:block) => {
                    each_sum!(
                        $i, $j, $body,
                        0 0, 0 1, 1 0, 1 1, 2 0, 2 1, 3 0, 3 1, 4 0, 4 1, 5 0, 5 1,
                        6 0, 6 1, 7 0, 7 1, 8 0, 9 0
                    )
                };
                ($i:ident, $j:ident, $body:block, $($row:literal $column:literal),+) => {
                    $(if $row < ROWS && $column < VECTORS {
                        let $i = $row % ROWS;
                        let $j = $column % VECTORS;
                        $body
                    })+
                };
            }
            // A spare row stores what the row that it repeats does, since all loads come before any store.
            macro_rules! finish {
                ($columns:expr) => {{
                    let to = |i: usize, j: usize| c[i].add(j * V::LANES);
                    let lanes = |j: usize| $columns - j * V::LANES;
                    if self.accumulate {
                        each_sum!(|i, j| {
                            sums[i][j] = sums[i][j] + V::load_some(to(i, j), lanes(j))
                        });
                    }
                    let finish = self.finish.skipping(cursor.first_column);
                    for_each_kind!(finish, {
                        each_sum!(|i, j| {
                            sums[i][j] = finish.apply(sums[i][j], to(i, j), j * V::LANES, lanes(j))
                        });
                    });
                    each_sum!(|i, j| { sums[i][j].store_some(to(i, j), lanes(j)) });
                }};
            }
            if columns < VECTORS * V::LANES {
                finish!(columns)
            } else {
                finish!(VECTORS * V::LANES)
            }
        }
    }
}

/// Iterates over the rows of A and C. `rows.a` and `rows.c` point to the start of the current
/// group.
struct RowCursor {
    rows: Rows,
    left: usize,
    index: usize,
    /// Of the panel.
    first_column: usize,
}

impl RowCursor {
    /// The next rows of A and C. Where too few are left, the last is repeated.
    #[inline(always)]
    fn take<const ROWS: usize>(&mut self) -> ([*const f32; ROWS], [*mut f32; ROWS]) {
        let rows = self.rows;
        let mut a = [rows.a; ROWS];
        let mut c = [rows.c; ROWS];
        if self.index + ROWS <= rows.per_group {
            for i in 0..ROWS {
                a[i] = rows.a.wrapping_add((self.index + i) * rows.a_steps[1]);
                c[i] = rows.c.wrapping_add((self.index + i) * rows.c_steps[1]);
            }
            self.index += ROWS;
            self.left -= ROWS;
            self.wrap();
            return (a, c);
        }
        for i in 0..ROWS {
            a[i] = self.rows.a.wrapping_add(self.index * rows.a_steps[1]);
            c[i] = self.rows.c.wrapping_add(self.index * rows.c_steps[1]);
            self.left = self.left.saturating_sub(1);
            self.index += usize::from(self.left > 0);
            self.wrap();
        }
        (a, c)
    }

    /// Goes on to the next group if this one has ended.
    #[inline(always)]
    fn wrap(&mut self) {
        let rows = &mut self.rows;
        if self.index == rows.per_group {
            rows.a = rows.a.wrapping_add(rows.a_steps[0]);
            rows.c = rows.c.wrapping_add(rows.c_steps[0]);
            self.index = 0;
        }
    }
}

/// The floats that a packed matrix takes.
pub(in crate::cpu) fn packed_len(isa: Isa, depth: usize, columns: usize) -> usize {
    crate::cpu::padded(depth * columns.next_multiple_of(width(isa)))
}

/// Copies `rows` by `columns` of `from` into panels that are `depth` rows tall, padded with zeros.
/// One of its steps must be 1.
///
/// # Safety
/// `from` must be readable for `rows` by `columns`. `to` must point to a row of the first panel
/// that has room for `rows` rows from there, as must each later panel.
pub(in crate::cpu) unsafe fn pack(
    isa: Isa,
    from: Matrix,
    rows: usize,
    columns: usize,
    to: *mut f32,
    depth: usize,
) {
    // SAFETY: both functions require what this one does, and one of the two steps is 1.
    dispatch!(isa, V => unsafe {
        match from.column_step {
            1 => pack_rows::<V>(from, rows, columns, to, depth),
            _ => pack_columns::<V>(from, rows, columns, to, depth),
        }
    });
}

/// Packs a row-major matrix. It reads along the rows, which is fastest from main memory.
///
/// # Safety
/// As for [`pack`], and the column step must be 1.
#[inline(always)]
unsafe fn pack_rows<V: Vector>(
    from: Matrix,
    rows: usize,
    columns: usize,
    to: *mut f32,
    depth: usize,
) {
    const PREFETCH_ROWS: usize = 8;
    let width = 2 * V::LANES;
    let whole = columns / width;
    let rest = columns % width;
    for row in 0..rows {
        // SAFETY: reads stay inside `rows` by `columns` of `from`, with partial loads at the edge,
        // and writes stay inside this row of each panel.
        unsafe {
            let mut source = from.first.add(row * from.row_step);
            let mut target = to.add(row * width);
            for _ in 0..whole {
                prefetch(source.wrapping_add(PREFETCH_ROWS * from.row_step));
                V::load(source).store(target);
                V::load(source.add(V::LANES)).store(target.add(V::LANES));
                source = source.add(width);
                target = target.wrapping_add(depth * width);
            }
            if rest > 0 {
                V::load_some(source, rest).store(target);
            }
            if rest > V::LANES {
                V::load_some(source.add(V::LANES), rest - V::LANES).store(target.add(V::LANES));
            }
        }
    }
}

/// # Safety
/// As for [`pack`], and the row step must be 1.
#[inline(always)]
unsafe fn pack_columns<V: Vector>(
    from: Matrix,
    rows: usize,
    columns: usize,
    to: *mut f32,
    depth: usize,
) {
    let width = 2 * V::LANES;
    for first in (0..columns).step_by(V::LANES) {
        let count = (columns - first).min(V::LANES);
        let squares = if count == V::LANES {
            rows / V::LANES
        } else {
            0
        };
        // SAFETY: only full squares are transposed as vectors and the rest is copied singly, so
        // reads stay inside `from`. Writes stay inside the first `rows` rows of the panel.
        unsafe {
            let source = from.first.add(first * from.column_step);
            let target = to.add(first / width * depth * width + first % width);
            for row in (0..squares).map(|square| square * V::LANES) {
                V::transpose(
                    source.add(row),
                    from.column_step,
                    target.add(row * width),
                    width,
                );
            }
            for row in squares * V::LANES..rows {
                V::splat(0.0).store(target.add(row * width));
                for column in 0..count.min(MAX_LANES) {
                    *target.add(row * width + column) =
                        *source.add(column * from.column_step + row);
                }
            }
        }
    }
}
