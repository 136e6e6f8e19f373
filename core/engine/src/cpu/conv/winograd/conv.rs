//! The convolution, and its gradient with respect to the images.

use core::ops::Range;

use super::{
    POINTS, Strip, TileReader, Tiles,
    transforms::{from_taps, to_results},
};
use crate::{
    backend::OpCall,
    cpu::{
        CACHE_LINE_FLOATS, Isa, Machine, Operands, Routine,
        fused::{Interpreter, Program},
        matmul::{
            panel::{self, Gemm, Matrix, Repeat, Rows, Run},
            prefetch::{Prefetcher, Purpose},
        },
        padded,
        simd::Vector,
    },
    error::Result,
    op::Window,
};

/// The tiles in a block: enough to amortise reading the kernel, and few enough to stay in cache.
pub(super) const BLOCK_TILES: usize = 24;

pub(in crate::cpu) struct WinogradConv {
    source: TileReader,
    tiles: Tiles,
    /// The target's channels, and that number rounded up to whole vectors.
    columns: usize,
    row_len: usize,
    /// For the input gradient, the kernel is flipped and its channel and filter axes are swapped.
    backward: bool,
    /// The floats of one point of the transformed kernel, packed.
    packed_len: usize,
    point_step: usize,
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

    /// The floats in a line of a strip's results. Whole vectors are written, so it ends with a
    /// spare one.
    fn line_len(&self) -> usize {
        padded(4 * self.tiles.longest_strip() * self.columns) + CACHE_LINE_FLOATS
    }

    /// A worker's scratch: a matrix for each point and a spare one, then a strip of pixels or of
    /// results.
    fn worker_len(&self) -> usize {
        (POINTS + 1) * self.point_step
            + self
                .source
                .scratch_len(&self.tiles)
                .max(4 * self.line_len())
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
    /// or `points`.
    unsafe fn block(
        &self,
        isa: Isa,
        operands: Operands,
        block: usize,
        points: *mut f32,
        mut epilogue: Option<&mut Interpreter>,
    ) {
        let step = self.point_step;
        let channels = self.source.spec.shape[3];
        let columns = self.columns;
        let [height, width] = self.tiles.size;
        let line_len = self.line_len();
        // SAFETY: `points` is this worker's scratch, which `worker_len` sized for the matrices and
        // a strip. Results are clipped to the image, and belong to this block alone.
        unsafe {
            // Each point's GEMM writes over the previous point's input, which is still in cache.
            let pixels = points.add(step);
            let strip_buffer = points.add((POINTS + 1) * step);
            for strip in self.tiles.strips(block) {
                self.source
                    .transform(isa, operands.inputs[0], &strip, strip_buffer, pixels, step);
            }
            let runs = [Run {
                a: 0,
                b: 0,
                len: channels,
            }];
            let per_group = self.tiles.len_of(block);
            let a_steps = [0, self.source.row_len];
            let c_steps = [0, self.row_len];
            let rows = Rows {
                groups: 1,
                per_group,
                a: pixels,
                a_steps,
                c: points,
                c_steps,
            };
            let repeat = Repeat {
                count: POINTS,
                a: step,
                b: self.packed_len,
                c: step,
            };
            let mut prefetcher = Prefetcher::default();
            self.source
                .prefetch(operands.inputs[0], &self.tiles, block + 1, &mut prefetcher);
            let lines = self.tiles.lines(block);
            let first = lines.start * width * columns;
            let len = lines.len() * width * columns;
            if let Some(interpreter) = &mut epilogue {
                interpreter.prefetch_operands(&mut prefetcher, first, [1, len], len)
            } else {
                prefetcher.add(
                    Purpose::Writing,
                    operands.output::<f32>(0).add(first).cast(),
                    [1, 4 * len],
                    0,
                )
            }
            Gemm::packed(isa, &runs, operands.scratch.cast(), channels, self.row_len).run_with(
                isa,
                &rows,
                repeat,
                &mut prefetcher,
            );

            for Strip {
                image,
                corner,
                places,
            } in self.tiles.strips(block)
            {
                let len = (4 * places.len()).min(width - corner[1]) * columns;
                dispatch!(isa, V => for (tile, place) in places.clone().enumerate() {
                    // A pixel's last vector may spill into the next pixel. Going through the
                    // channels in reverse lets that pixel's first vector overwrite the spill.
                    for vector in (0..columns.div_ceil(V::LANES)).rev() {
                        let channel = vector * V::LANES;
                        let from = points.add(place * self.row_len + channel);
                        let to = strip_buffer.add(4 * tile * columns + channel);
                        transform_2d!(to_results: 6 to 4,
                            |row, column| V::load(from.add((row * 6 + column) * step)),
                            |value| value.store(to.add(row * line_len + column * columns)));
                    }
                });
                for row in 0..4.min(height - corner[0]) {
                    let position =
                        ((image * height + corner[0] + row) * width + corner[1]) * columns;
                    let results = strip_buffer.add(row * line_len);
                    if let Some(interpreter) = &mut epilogue {
                        interpreter.run(position, len, results)
                    } else {
                        operands
                            .output::<f32>(0)
                            .add(position)
                            .copy_from_nonoverlapping(results, len)
                    }
                }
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
                let points = operands
                    .scratch
                    .cast::<f32>()
                    .add(kernel_len + worker * self.worker_len());
                Interpreter::with_optional(
                    self.epilogue.as_ref(),
                    isa,
                    operands.for_epilogue(),
                    |epilogue| self.block(isa, operands, block, points, epilogue),
                );
            });
        }
        Ok(())
    }
}
