//! The convolution, and its gradient with respect to the images.

use core::ops::Range;

use super::{POINTS, Source, Strip, Tiles, transforms::{from_taps, to_results}};
use crate::{Result, Window, backend::Call, cpu::{Isa, Machine, Operands, Routine, matmul::{prefetch::{Ahead, Purpose}, panel::{self, Matrix, Product, Repeat, Rows, Run}}, fused::{Program, Session}, padded, simd::Vector}};

/// Enough to share each read of the kernel, and few enough to stay in cache.
pub(super) const BLOCK_TILES: usize = 24;

pub(in crate::cpu) struct Conv {
    source: Source,
    tiles: Tiles,
    /// The target's channels, and those in whole vectors.
    columns: usize,
    row_len: usize,
    /// Going backwards, the kernel is turned round and its channels swap sides.
    backward: bool,
    /// The floats of one point of the transformed kernel, packed.
    packed_len: usize,
    point_step: usize,
    workers: usize,
    epilogue: Option<Program>,
}

impl Conv {
    pub fn new(
        machine: &Machine,
        window: &Window,
        call: &Call,
        backward: bool,
        epilogue: Option<Program>,
    ) -> Self {
        let (isa, source, target) = (machine.isa, call.inputs[0], call.outputs[0]);
        let overhang = [0, 1].map(|axis| match backward {
            false => window.place(axis, source.shape[1 + axis]).1,
            true => 2 - window.place(axis, target.shape[1 + axis]).1,
        });
        let (channels, columns) = (source.shape[3], target.shape[3]);
        let (source, tiles) = (Source::new(isa, source, 6, overhang), Tiles::new(target, BLOCK_TILES));
        let row_len = columns.next_multiple_of(isa.lanes());
        let cycles = target.shape.size().saturating_mul(channels) / 4;
        Self {
            packed_len: panel::packed_len(isa, channels, columns),
            point_step: tiles.point_step(row_len.max(source.row_len)),
            workers: machine.workers(cycles).min(tiles.blocks()),
            source,
            tiles,
            columns,
            row_len,
            backward,
            epilogue,
        }
    }

    /// The floats in a line of a strip's results. Whole vectors are written, so it ends with a spare one.
    fn line_len(&self) -> usize {
        padded(4 * self.tiles.longest_strip() * self.columns) + 16
    }

    /// The points' matrices with a spare one, and room for a strip of pixels or of results.
    fn worker_len(&self) -> usize {
        (POINTS + 1) * self.point_step + self.source.scratch_len(&self.tiles).max(4 * self.line_len())
    }

    /// # Safety
    /// `at` holds the operands, and no other thread has these panels of the scratch.
    unsafe fn transform_kernel(&self, isa: Isa, at: Operands, panels: Range<usize>) {
        let (channels, width) = (self.source.spec.shape[3], panel::width(isa));
        let [row_step, column_step] = if self.backward { [1, channels] } else { [self.columns, 1] };
        // SAFETY: the caller's promise. The taps are packed into the first nine points, and read before any is written.
        unsafe {
            for panel in panels {
                let (to, columns) = (
                    at.scratch.cast::<f32>().add(panel * channels * width),
                    width.min(self.columns - panel * width),
                );
                for tap in 0..9 {
                    let start = if self.backward { 8 - tap } else { tap } * channels * self.columns;
                    let first = at.input::<f32>(1).add(start + panel * width * column_step);
                    panel::pack(
                        isa,
                        Matrix { first, row_step, column_step },
                        channels,
                        columns,
                        to.add(tap * self.packed_len),
                        channels,
                    );
                }
                dispatch!(isa, V => for place in (0..channels * width).step_by(V::LANES).filter(|place| place % width < columns) {
                    both_ways!(from_taps: 3 to 6,
                        |row, column| V::load(to.add((row * 3 + column) * self.packed_len + place)),
                        |value| value.store(to.add((row * 6 + column) * self.packed_len + place)));
                });
            }
        }
    }

    /// # Safety
    /// `at` holds the operands with the kernel transformed, and no other thread has this block or `points`.
    unsafe fn block(
        &self,
        isa: Isa,
        at: Operands,
        block: usize,
        points: *mut f32,
        mut epilogue: Option<&mut Session>,
    ) {
        let (step, channels, columns) = (self.point_step, self.source.spec.shape[3], self.columns);
        let ([height, width], line_len) = (self.tiles.size, self.line_len());
        // SAFETY: the caller's promise; the results are clipped to the image.
        unsafe {
            // Each point's product goes where the point before it was, which is still in cache.
            let (pixels, strip_room) = (points.add(step), points.add((POINTS + 1) * step));
            for strip in self.tiles.strips(block) {
                self.source.transform(isa, at.inputs[0], &strip, strip_room, pixels, step);
            }
            let (runs, per_group) = ([Run { a: 0, b: 0, len: channels }], self.tiles.len_of(block));
            let (a_steps, c_steps) = ([0, self.source.row_len], [0, self.row_len]);
            let rows = Rows { groups: 1, per_group, a: pixels, a_steps, c: points, c_steps };
            let (repeat, mut ahead) =
                (Repeat { count: POINTS, a: step, b: self.packed_len, c: step }, Ahead::default());
            self.source.ahead(at.inputs[0], &self.tiles, block + 1, &mut ahead);
            let lines = self.tiles.lines(block);
            let (first, len) = (lines.start * width * columns, lines.len() * width * columns);
            match &mut epilogue {
                Some(session) => session.fetch_with(&mut ahead, first, [1, len], len),
                None => ahead.add(Purpose::Writing, at.output::<f32>(0).add(first).cast(), [1, 4 * len], 0),
            }
            Product::packed(isa, &runs, at.scratch.cast(), channels, self.row_len)
                .run_with(isa, &rows, repeat, &mut ahead);

            for Strip { image, corner, places } in self.tiles.strips(block) {
                let len = (4 * places.len()).min(width - corner[1]) * columns;
                dispatch!(isa, V => for (tile, place) in places.clone().enumerate() {
                    // Backwards, so that what a last, partial vector spills is written over by the next pixel's first.
                    for channel in (0..columns.div_ceil(V::LANES)).rev().map(|vector| vector * V::LANES) {
                        let (from, to) = (points.add(place * self.row_len + channel), strip_room.add(4 * tile * columns + channel));
                        both_ways!(to_results: 6 to 4,
                            |row, column| V::load(from.add((row * 6 + column) * step)),
                            |value| value.store(to.add(row * line_len + column * columns)));
                    }
                });
                for row in 0..4.min(height - corner[0]) {
                    let position = ((image * height + corner[0] + row) * width + corner[1]) * columns;
                    let results = strip_room.add(row * line_len);
                    match &mut epilogue {
                        Some(session) => session.run(position, len, results),
                        None => at.output::<f32>(0).add(position).copy_from_nonoverlapping(results, len),
                    }
                }
            }
        }
    }
}

impl Routine for Conv {
    fn scratch_bytes(&self) -> usize {
        (POINTS * self.packed_len + self.workers * self.worker_len()) * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (isa, kernel_len) = (machine.isa, POINTS * self.packed_len);
        // SAFETY: tasks have their own panels of the kernel, blocks their own results, and workers their own scratch.
        unsafe {
            let panels = self.columns.div_ceil(panel::width(isa));
            machine.split(panels, 1, kernel_len / 2, &|panels| self.transform_kernel(isa, at, panels));
            machine.parallel(self.workers, self.tiles.blocks(), &|block, worker| {
                let points = at.scratch.cast::<f32>().add(kernel_len + worker * self.worker_len());
                Session::with_any(self.epilogue.as_ref(), isa, at.of_epilogue(), |epilogue| {
                    self.block(isa, at, block, points, epilogue)
                });
            });
        }
        Ok(())
    }
}
