//! Direct convolution, and its gradient with respect to the images, which is a convolution too.
//!
//! A task takes a band of lines of one image, pads it if it must, and runs the panel kernel with a
//! pixel for a row and the window's taps for runs. Nothing is unfolded.

#[cfg(test)]
pub(super) mod tests;

use alloc::{vec, vec::Vec};
use core::ops::Range;

use super::{
    Isa, Machine, Operands, Routine,
    ahead::Ahead,
    formula::{Program, Session},
    padded,
    panel::{self, Matrix, Product, Repeat, Rows, Run},
    part_mut,
    widen::Floats,
};
use crate::{
    Result, Shape, Spec, Window,
    backend::{Address, Call},
};

/// The floats that a band should read or write, at most, to stay in cache.
const BAND: usize = if cfg!(target_os = "none") { 1 << 9 } else { 1 << 13 };

/// Fewer pixels in a band would waste tiles, and reread the kernel too often.
const MIN_BAND_PIXELS: usize = 48;

/// How one axis of the target draws on the source.
///
/// Target position `j * phases.len() + p` reads the source at `j * step + offset`, for each tap of
/// phase `p`. Going forwards there is one phase. Going backwards there is one for each place in
/// the stride, which saves multiplying by the gaps.
pub(super) struct Axis {
    /// Each tap's index in the kernel and its offset, by rising offset.
    phases: Vec<Vec<(usize, isize)>>,
    pub step: usize,
    source_len: usize,
    target_len: usize,
    /// The lowest offset, and the distance from there to just past the highest.
    lowest: isize,
    reach: usize,
}

impl Axis {
    pub fn forward(window: &Window, axis: usize, len: usize) -> Self {
        let (positions, overhang) = window.place(axis, len);
        let taps = (0..window.size[axis])
            .map(|tap| (tap, (tap * window.dilation[axis]) as isize - overhang as isize));
        Self::new(vec![taps.collect()], window.strides[axis], len, positions)
    }

    fn backward(window: &Window, axis: usize, len: usize) -> Self {
        let ((positions, overhang), stride) = (window.place(axis, len), window.strides[axis] as isize);
        let taps = |phase: usize| {
            let distances = (0..window.size[axis])
                .rev()
                .map(|tap| (tap, (phase + overhang) as isize - (tap * window.dilation[axis]) as isize));
            distances
                .filter(|(_, distance)| distance % stride == 0)
                .map(|(tap, distance)| (tap, distance / stride))
                .collect()
        };
        Self::new((0..window.strides[axis].min(len)).map(taps).collect(), 1, positions, len)
    }

    fn new(phases: Vec<Vec<(usize, isize)>>, step: usize, source_len: usize, target_len: usize) -> Self {
        let offsets = || phases.iter().flatten().map(|&(_, offset)| offset);
        let (lowest, highest) = (offsets().min().unwrap_or(0), offsets().max().unwrap_or(0));
        Self { phases, step, source_len, target_len, lowest, reach: (highest - lowest) as usize + 1 }
    }

    /// How many values `j` takes.
    pub fn count(&self) -> usize {
        self.target_len.div_ceil(self.phases.len())
    }

    /// The source positions that `count` values of `j` read.
    fn span(&self, count: usize) -> usize {
        (count - 1) * self.step + self.reach
    }

    /// The offsets of all the phases' taps, rising and each only once.
    fn offsets(&self) -> Vec<isize> {
        let mut offsets: Vec<isize> = self.phases.iter().flatten().map(|&(_, offset)| offset).collect();
        offsets.sort_unstable();
        offsets.dedup();
        offsets
    }

    fn overhangs(&self) -> bool {
        self.lowest != 0 || self.span(self.count()) > self.source_len
    }
}

/// Source images, read a band at a time with zeros around them.
///
/// A band is usually a run of neighbouring lines. Where dilation or a stride leaves most of those
/// unread, the copy holds only each tap's own lines, one tap after another. For a band two lines
/// high and three taps with a dilation of 100:
///
/// ```text
/// neighbouring:  0 1 2 3 .. 200 201
/// by tap:        0 1 | 100 101 | 200 201
/// ```
pub(super) struct Bands {
    pub down: Axis,
    pub across: Axis,
    pub channels: usize,
    /// The values of `j`, going down, in a band.
    pub height: usize,
    floats: Floats,
    /// Whether a band is copied, to be padded or widened.
    is_copied: bool,
    /// The taps' offsets going down, if the copy is laid out by tap.
    tap_offsets: Option<Vec<isize>>,
}

impl Bands {
    /// `most` limits a band's height, beside the cache.
    pub fn new([down, across]: [Axis; 2], images: Spec, most: usize) -> Self {
        let (channels, floats) = (images.shape[3], Floats::of(images));
        let is_copied = floats.is_narrow || down.overhangs() || across.overhangs();
        let mut bands = Self { down, across, channels, height: 1, floats, is_copied, tap_offsets: None };
        let least = MIN_BAND_PIXELS.div_ceil(bands.across.count());
        let height = (BAND / bands.line_step() / bands.down.step).min(most).max(least);
        bands.height = bands.down.count().div_ceil(bands.down.count().div_ceil(height));
        let offsets = bands.down.offsets();
        if is_copied && offsets.len() * bands.height < bands.down.span(bands.height) {
            bands.tap_offsets = Some(offsets);
        }
        bands
    }

    pub fn per_image(&self) -> usize {
        self.down.count().div_ceil(self.height)
    }

    /// The image and the values of `j` that make band `index`.
    pub fn locate(&self, index: usize) -> (usize, Range<usize>) {
        let first = index % self.per_image() * self.height;
        (index / self.per_image(), first..self.down.count().min(first + self.height))
    }

    /// The floats from one line of a band to the next.
    fn line_step(&self) -> usize {
        self.channels
            * if self.is_copied { self.across.span(self.across.count()) } else { self.across.source_len }
    }

    /// The floats from the line that a tap reads for one value of `j` to the one for the next.
    pub fn row_step(&self) -> usize {
        let lines = if self.tap_offsets.is_some() { 1 } else { self.down.step };
        lines * self.line_step()
    }

    /// Where in a band the first line starts that the tap at `offset`, going down, reads.
    fn tap_start(&self, offset: isize) -> usize {
        let line = match &self.tap_offsets {
            Some(offsets) => offsets.partition_point(|&other| other < offset) * self.height,
            None => (offset - self.down.lowest) as usize,
        };
        line * self.line_step()
    }

    /// The floats from one tap's lines to the next one's, where the taps are `dilation` lines apart.
    pub fn tap_step(&self, dilation: usize) -> usize {
        self.tap_start(self.down.lowest + dilation as isize)
    }

    pub fn scratch_len(&self) -> usize {
        let lines = match &self.tap_offsets {
            Some(offsets) => offsets.len() * self.height,
            None if self.is_copied => self.down.span(self.height),
            None => 0,
        };
        padded(lines * self.line_step())
    }

    /// Where the lowest taps of the band's first pixel are: in the images, or in a padded copy.
    ///
    /// # Safety
    /// `images` has that image, and `scratch` is this thread's and holds `scratch_len`.
    pub unsafe fn read(
        &self,
        isa: Isa,
        images: Address,
        image: usize,
        lines: &Range<usize>,
        scratch: *mut f32,
    ) -> *const f32 {
        let (down, across, line_step) = (&self.down, &self.across, self.line_step());
        let source_line = across.source_len * self.channels;
        let image = self.floats.at(images, image * down.source_len * source_line);
        let first = (lines.start * down.step) as isize + down.lowest;
        if !self.is_copied {
            return self.floats.at(image, first as usize * source_line).cast();
        }
        let before = (across.lowest.min(0).unsigned_abs() * self.channels).min(line_step);
        let skipped = (across.lowest.max(0) as usize * self.channels).min(source_line);
        let copied = (source_line - skipped).min(line_step - before);
        let copy_line = |index: usize, line: isize| {
            // SAFETY: `index` is below the lines that `scratch_len` counts, and the copy is clipped to both lines.
            unsafe {
                let to = part_mut(scratch, index * line_step, line_step);
                if (0..down.source_len as isize).contains(&line) {
                    to[..before].fill(0.0);
                    let from = self.floats.at(image, line as usize * source_line + skipped);
                    self.floats.read(isa, from, &mut to[before..][..copied]);
                    to[before + copied..].fill(0.0);
                } else {
                    to.fill(0.0);
                }
            }
        };
        if let Some(offsets) = &self.tap_offsets {
            for (tap, offset) in offsets.iter().enumerate() {
                for (row, j) in lines.clone().enumerate() {
                    copy_line(tap * self.height + row, (j * down.step) as isize + offset);
                }
            }
        } else {
            for index in 0..down.span(lines.len()) {
                copy_line(index, first + index as isize);
            }
        }
        scratch
    }
}

pub(super) struct Conv {
    bands: Bands,
    images: usize,
    /// The target's channels.
    columns: usize,
    /// Where each tap's matrix is in the kernel, in the order that they are packed.
    taps: Vec<usize>,
    /// The steps of that matrix between source channels and between target channels.
    tap_steps: [usize; 2],
    /// The sum for each pair of phases.
    phases: Vec<([usize; 2], Vec<Run>)>,
    workers: usize,
    packed_len: usize,
    results_len: usize,
    epilogue: Option<Program>,
}

impl Conv {
    pub fn forward(machine: &Machine, window: &Window, call: &Call, epilogue: Option<Program>) -> Self {
        let axes = [0, 1].map(|axis| Axis::forward(window, axis, call.inputs[0].shape[1 + axis]));
        Self::new(machine, axes, call, [call.inputs[1].shape[3], 1], epilogue)
    }

    pub fn backward(machine: &Machine, window: &Window, call: &Call, epilogue: Option<Program>) -> Self {
        let axes = [0, 1].map(|axis| Axis::backward(window, axis, call.outputs[0].shape[1 + axis]));
        Self::new(machine, axes, call, [1, call.inputs[1].shape[3]], epilogue)
    }

    fn new(
        machine: &Machine,
        axes: [Axis; 2],
        call: &Call,
        tap_steps: [usize; 2],
        epilogue: Option<Program>,
    ) -> Self {
        let (kernel, target): (Shape, Shape) = (call.inputs[1].shape, call.outputs[0].shape);
        let (channels, columns, width) = (call.inputs[0].shape[3], target[3], panel::width(machine.isa));
        let target_band = axes[0].phases.len() * target[2] * columns;
        let bands = Bands::new(axes, call.inputs[0], BAND / target_band);

        let (down, across) = (&bands.down, &bands.across);
        let (mut taps, mut phases) = (Vec::new(), Vec::new());
        for (row_phase, rows) in down.phases.iter().enumerate() {
            for (column_phase, columns) in across.phases.iter().enumerate() {
                let mut runs: Vec<Run> = Vec::new();
                for (&(row, below), &(column, right)) in
                    rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column)))
                {
                    let a = bands.tap_start(below) + (right - across.lowest) as usize * channels;
                    match runs.last_mut() {
                        Some(run) if run.a + run.len == a => run.len += channels,
                        _ => runs.push(Run { a, b: taps.len() * channels * width, len: channels }),
                    }
                    taps.push((row * kernel[1] + column) * kernel[2] * kernel[3]);
                }
                phases.push(([row_phase, column_phase], runs));
            }
        }
        let products = (target[0] * down.count() * across.count()).saturating_mul(kernel.size());
        let cycles = (products / width).saturating_add(target.size());
        Self {
            images: target[0],
            // A band of a sequence is all of it, so an idle worker's scratch would be large.
            workers: machine.workers(cycles).min(target[0] * bands.per_image()),
            packed_len: panel::packed_len(machine.isa, taps.len() * channels, columns),
            results_len: if epilogue.is_some() { padded(bands.height * target_band) } else { 0 },
            bands,
            columns,
            taps,
            tap_steps,
            phases,
            epilogue,
        }
    }

    fn worker_len(&self) -> usize {
        self.bands.scratch_len() + self.results_len
    }

    /// # Safety
    /// `at` holds the operands with the kernel packed, and no other thread has this band or this worker's scratch.
    unsafe fn band(
        &self,
        isa: Isa,
        at: Operands,
        band: usize,
        worker: usize,
        mut epilogue: Option<&mut Session>,
    ) {
        let Bands { down, across, channels, .. } = &self.bands;
        let (image, lines) = self.bands.locate(band);
        let (row_phases, column_phases, target_line) =
            (down.phases.len(), across.phases.len(), across.target_len * self.columns);
        let target_lines = down.target_len.min(lines.end * row_phases) - lines.start * row_phases;
        let position = (image * down.target_len + lines.start * row_phases) * target_line;
        let packed = at.scratch.cast::<f32>();
        // SAFETY: the caller's promise; the runs stay inside the band, and the rows inside the target.
        unsafe {
            let scratch = packed.add(self.packed_len + worker * self.worker_len());
            let source = self.bands.read(isa, at.inputs[0], image, &lines, scratch);
            let target = if epilogue.is_some() {
                scratch.add(self.bands.scratch_len())
            } else {
                at.output::<f32>(0).add(position)
            };
            let mut ahead = Ahead::default();
            if let Some(session) = &mut epilogue {
                session.fetch_with(&mut ahead, position, [target_lines, target_line], target_line);
            }
            for ([row_phase, column_phase], runs) in &self.phases {
                let rows = Rows {
                    groups: target_lines.saturating_sub(*row_phase).div_ceil(row_phases),
                    per_group: (across.target_len - column_phase).div_ceil(column_phases),
                    a: source,
                    a_steps: [self.bands.row_step(), across.step * channels],
                    c: target.wrapping_add(row_phase * target_line + column_phase * self.columns),
                    c_steps: [row_phases * target_line, column_phases * self.columns],
                };
                if rows.groups > 0 {
                    Product::packed(isa, runs, packed, self.taps.len() * channels, self.columns).run_with(
                        isa,
                        &rows,
                        Repeat::ONCE,
                        &mut ahead,
                    );
                }
            }
            if let Some(session) = epilogue {
                session.run(position, target_lines * target_line, target);
            }
        }
    }
}

impl Routine for Conv {
    fn scratch_bytes(&self) -> usize {
        self.workers
            .saturating_mul(self.worker_len())
            .saturating_add(self.packed_len)
            .saturating_mul(size_of::<f32>())
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (isa, channels, [row_step, column_step]) = (machine.isa, self.bands.channels, self.tap_steps);
        // SAFETY: taps have their own rows of the packed kernel, bands their own lines of the target,
        // and workers their own scratch.
        unsafe {
            machine.split(self.taps.len(), 1, self.packed_len / 2, &|taps| {
                for tap in taps {
                    let matrix =
                        Matrix { first: at.input::<f32>(1).add(self.taps[tap]), row_step, column_step };
                    let to = at.scratch.cast::<f32>().add(tap * channels * panel::width(isa));
                    panel::pack(isa, matrix, channels, self.columns, to, self.taps.len() * channels);
                }
            });
            machine.parallel(self.workers, self.images * self.bands.per_image(), &|band, worker| {
                Session::with_any(self.epilogue.as_ref(), isa, at.of_epilogue(), |epilogue| {
                    self.band(isa, at, band, worker, epilogue)
                });
            });
        }
        Ok(())
    }
}
