//! The convolution, and its gradient with respect to the images.

use core::ops::Range;

use super::{
    POINTS, Strip, Tiles,
    products::{Points, SLOTS, TILE_GROUP, ThroughKernel},
    reader::TileReader,
    transforms::{from_taps, to_results},
};
use crate::{
    backend::OpCall,
    cpu::{
        CACHE_LINE_FLOATS, Isa, Machine, Operands, Routine,
        fused::{InRegisters, Interpreter, Program, for_each_kind},
        matmul::{
            panel::{self, Matrix},
            prefetch::{Prefetcher, Purpose},
        },
        padded,
        simd::Vector,
        slice_at_mut,
    },
    error::Result,
    op::Window,
};

/// The tiles in a block: enough to amortise reading the kernel, and few enough to stay in cache.
pub(super) const BLOCK_TILES: usize = 2 * TILE_GROUP;

pub(in crate::cpu) struct WinogradConv {
    source: TileReader,
    tiles: Tiles,
    /// The target's channels.
    columns: usize,
    /// For the input gradient, the kernel is flipped and its channel and filter axes are swapped.
    backward: bool,
    /// The floats of one point of the transformed kernel, packed.
    packed_len: usize,
    /// The floats of one plane of a block's points, and of them all.
    plane_len: usize,
    points_len: usize,
    workers: usize,
    epilogue: Option<Program>,
}

impl WinogradConv {
    pub fn new(
        machine: &Machine,
        window: &Window,
        call: &OpCall,
        backward: bool,
        epilogue: Option<Program>,
    ) -> Self {
        let isa = machine.isa;
        let source = call.inputs[0];
        let target = call.outputs[0];
        let overhang = [0, 1].map(|axis| {
            if backward {
                2 - window.place(axis, target.shape[1 + axis]).1
            } else {
                window.place(axis, source.shape[1 + axis]).1
            }
        });
        let channels = source.shape[3];
        let columns = target.shape[3];
        let source = TileReader::new(isa, source, 6, overhang);
        let tiles = Tiles::new(target, BLOCK_TILES);
        let plane_len = Points::plane_len(isa, BLOCK_TILES);
        let cycles = target.shape.size().saturating_mul(channels) / 4;
        Self {
            packed_len: panel::packed_len(isa, channels, columns),
            plane_len,
            points_len: channels.max(columns).div_ceil(isa.lanes()) * plane_len,
            workers: machine.workers(cycles).min(tiles.blocks()),
            source,
            tiles,
            columns,
            backward,
            epilogue,
        }
    }

    /// The floats in a line of a strip's results. Whole vectors are written, so it ends with a
    /// spare one.
    fn line_len(&self) -> usize {
        padded(4 * self.tiles.longest_strip() * self.columns) + CACHE_LINE_FLOATS
    }

    /// A worker's scratch: a block's points, then a strip of pixels or of results.
    fn worker_len(&self) -> usize {
        self.points_len
            + self
                .source
                .scratch_len(&self.tiles)
                .max(4 * self.line_len())
            + super::gap_between(self.workers)
    }

    /// # Safety
    /// `operands` must be valid, and no other thread may use these panels of the scratch.
    unsafe fn transform_kernel(&self, isa: Isa, operands: Operands, panels: Range<usize>) {
        let channels = self.source.spec.shape[3];
        let width = panel::width(isa);
        let [row_step, column_step] = if self.backward {
            [1, channels]
        } else {
            [self.columns, 1]
        };
        // SAFETY: the caller guarantees the kernel and these panels of the scratch. The taps are
        // packed into the first nine points, and each vector of them is read before it is
        // overwritten.
        unsafe {
            for panel in panels {
                let to = operands.scratch.cast::<f32>().add(panel * channels * width);
                let columns = width.min(self.columns - panel * width);
                for tap in 0..9 {
                    let start = if self.backward { 8 - tap } else { tap } * channels * self.columns;
                    let first = operands
                        .input::<f32>(1)
                        .add(start + panel * width * column_step);
                    panel::pack(
                        isa,
                        Matrix {
                            first,
                            row_step,
                            column_step,
                        },
                        channels,
                        columns,
                        to.add(tap * self.packed_len),
                        channels,
                    );
                }
                dispatch!(isa, V => for place in (0..channels * width)
                    .step_by(V::LANES)
                    .filter(|place| place % width < columns)
                {
                    transform_2d!(from_taps: 3 to 6,
                        |row, column| V::load(to.add((row * 3 + column) * self.packed_len + place)),
                        |value| value.store(to.add((row * 6 + column) * self.packed_len + place)));
                });
            }
        }
    }

    /// # Safety
    /// `operands` must be valid with the kernel transformed, and no other thread may use this block
    /// or `scratch`.
    unsafe fn block(
        &self,
        isa: Isa,
        operands: Operands,
        block: usize,
        scratch: *mut f32,
        mut epilogue: Option<&mut Interpreter>,
    ) {
        let points = Points {
            first: scratch,
            plane_len: self.plane_len,
        };
        let strip_buffer = scratch.wrapping_add(self.points_len);
        let tiles = self.tiles.len_of(block);
        let products = ThroughKernel {
            points,
            tiles: tiles.next_multiple_of(TILE_GROUP),
            channels: self.source.spec.shape[3],
            columns: self.columns,
            kernel: operands.scratch.cast(),
            packed_len: self.packed_len,
        };

        let mut prefetcher = Prefetcher::default();
        self.source
            .prefetch(operands.inputs[0], &self.tiles, block + 1, &mut prefetcher);
        let lines = self.tiles.lines(block);
        let line = self.tiles.size[1] * self.columns;
        let first = lines.start * line;
        let len = lines.len() * line;
        if let Some(interpreter) = &mut epilogue {
            interpreter.prefetch_operands(&mut prefetcher, first, [1, len], len)
        } else {
            let results = operands.output::<f32>(0).wrapping_add(first);
            prefetcher.add(Purpose::Writing, results.cast(), [1, 4 * len], 0)
        }

        // SAFETY: `worker_len` sized this worker's scratch for the points and a strip. The tiles that only fill up the
        // last group are zeroed, so all that is multiplied has been written.
        unsafe {
            if products.tiles > tiles {
                let [start, end] = [tiles, products.tiles].map(|tile| tile * SLOTS * isa.lanes());
                for plane in 0..self.source.planes {
                    slice_at_mut(scratch, plane * self.plane_len + start, end - start).fill(0.0);
                }
            }
            for strip in self.tiles.strips(block) {
                self.source
                    .transform(isa, operands.inputs[0], &strip, strip_buffer, points);
            }
            products.run(isa, &mut prefetcher);
            for strip in self.tiles.strips(block) {
                self.write(isa, operands, &strip, points, epilogue.as_deref_mut());
            }
        }
    }

    /// Turns a strip's points into its results, and runs the epilogue on them.
    ///
    /// # Safety
    /// As for [`block`](Self::block), and `points` must be the start of its scratch, with the products done.
    unsafe fn write(
        &self,
        isa: Isa,
        operands: Operands,
        strip: &Strip,
        points: Points,
        mut epilogue: Option<&mut Interpreter>,
    ) {
        let Strip {
            image,
            corner,
            places,
        } = strip;
        let columns = self.columns;
        let [height, width] = self.tiles.size;
        let position = ((image * height + corner[0]) * width + corner[1]) * columns;
        let output = operands.output::<f32>(0).wrapping_add(position);
        let buffer = points.first.wrapping_add(self.points_len);

        // Whole vectors of whole tiles can go straight to the output. Others wait in the buffer.
        let is_whole = columns.is_multiple_of(isa.lanes())
            && corner[0] + 4 <= height
            && corner[1] + 4 * places.len() <= width;
        let in_registers = InRegisters::of(epilogue.as_deref(), columns).filter(|_| is_whole);
        let (target, line_len) = match in_registers {
            Some(_) => (output, width * columns),
            None => (buffer, self.line_len()),
        };
        let finish = in_registers.unwrap_or(InRegisters::Nothing);
        // SAFETY: the buffer holds a strip and a spare vector. What goes to the output is inside the image, and belongs
        // to this block alone.
        unsafe {
            dispatch!(isa, V => for_each_kind!(finish, {
                strip_to_results::<V>(points, places.clone(), columns, target, line_len, finish)
            }));
            if in_registers.is_some() {
                return;
            }
            let len = (4 * places.len()).min(width - corner[1]) * columns;
            for row in 0..4.min(height - corner[0]) {
                let offset = row * width * columns;
                let results = buffer.add(row * line_len);
                match &mut epilogue {
                    Some(interpreter) => interpreter.run(position + offset, len, results),
                    None => output.add(offset).copy_from_nonoverlapping(results, len),
                }
            }
        }
    }
}

/// Writes four lines of results, `line_len` apart.
///
/// # Safety
/// The points at `places` must be complete. `target` must have room for their results in whole vectors, and be their
/// place in the output unless `finish` is nothing.
#[inline(always)]
unsafe fn strip_to_results<V: Vector>(
    points: Points,
    places: Range<usize>,
    columns: usize,
    target: *mut f32,
    line_len: usize,
    finish: InRegisters,
) {
    for (tile, place) in places.enumerate() {
        // A pixel's last vector may spill into the next pixel. Going through the
        // channels in reverse lets that pixel's first vector overwrite the spill.
        for plane in (0..columns.div_ceil(V::LANES)).rev() {
            let from = points.at::<V>(plane, place, 0);
            let channel = plane * V::LANES;
            // SAFETY: these are the tile's own slots and results.
            unsafe {
                let corner = target.add(4 * tile * columns + channel);
                transform_2d!(to_results: 6 to 4,
                |row, column| V::load(from.add((row * 6 + column) * V::LANES)),
                |value| {
                    let to = corner.add(row * line_len + column * columns);
                    finish.apply(value, to, channel, V::LANES).store(to)
                });
            }
        }
    }
}

impl Routine for WinogradConv {
    fn scratch_bytes(&self) -> usize {
        (POINTS * self.packed_len + self.workers * self.worker_len()) * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        let kernel_len = POINTS * self.packed_len;
        // SAFETY: tasks have their own panels of the kernel, blocks their own results, and workers
        // their own scratch.
        unsafe {
            let panels = self.columns.div_ceil(panel::width(isa));
            machine.split(panels, 1, kernel_len / 2, &|panels| {
                self.transform_kernel(isa, operands, panels)
            });
            machine.parallel(self.workers, self.tiles.blocks(), &|block, worker| {
                let scratch = operands
                    .scratch
                    .cast::<f32>()
                    .add(kernel_len + worker * self.worker_len());
                Interpreter::with_optional(
                    self.epilogue.as_ref(),
                    isa,
                    operands.for_epilogue(),
                    |epilogue| self.block(isa, operands, block, scratch, epilogue),
                );
            });
        }
        Ok(())
    }
}
