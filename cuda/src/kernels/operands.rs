//! The operands of a GEMM: matrices, and a convolution's patches and filters, read as if they were.

use nnscript_engine::backend::OpCall;
use nnscript_engine::op::Slide;
use nnscript_engine::{DType, Spec};

use super::Broadcast;
use crate::launch::{Arguments, Divisor, Place, Pointer};

// The kernels' `Access`.
const SINGLY: u32 = 1;
const AS_BFLOAT16: u32 = 2;
const ROUNDED_TO_BFLOAT16: u32 = 4;

/// Where a tensor is, and what it holds.
#[derive(Clone, Copy)]
pub struct Stored {
    pub data: Pointer,
    pub spec: Spec,
}

impl Stored {
    pub fn input(call: &OpCall, input: usize) -> Self {
        Self {
            data: Place::Input(input).plus(0),
            spec: call.inputs[input],
        }
    }
}

/// The kernels' `Matrix`, `Filters`, `Patches` or `PhasePatches`.
pub struct Operand {
    data: Pointer,
    pub dtype: DType,
    /// A power of two that divides this also divides the start and the length of each run of its elements.
    run: usize,
    /// The fields that follow `Access`. `outers` is kept apart because it shares a 64-bit word with it.
    pub outers: usize,
    rest: Arguments,
}

/// One axis of some patches: position `p`'s tap `t` reads pixel `first + p * step + t * reach` of `limit`.
#[derive(Clone, Copy)]
struct PatchAxis {
    positions: usize,
    taps: usize,
    first: isize,
    step: usize,
    reach: isize,
    limit: usize,
}

/// The pixels of one axis that are whole strides after `pixel`, and the taps that meet them.
#[derive(Clone, Copy)]
pub struct Phase {
    slide: Slide,
    pixel: usize,
    first_tap: usize,
    tap_step: usize,
}

impl Phase {
    pub fn all(slide: Slide) -> impl Iterator<Item = Self> + Clone {
        let Slide {
            stride,
            dilation,
            taps,
            ..
        } = slide;
        (0..stride.min(slide.len)).map(move |pixel| {
            let mut meeting = (0..taps)
                .filter(|tap| tap * dilation % stride == (pixel + slide.overhang) % stride);
            let first_tap = meeting.next().unwrap_or(taps);
            Self {
                slide,
                pixel,
                first_tap,
                tap_step: meeting.next().map_or(taps, |second| second - first_tap),
            }
        })
    }

    fn taps(self) -> usize {
        (self.slide.taps - self.first_tap).div_ceil(self.tap_step)
    }

    /// Where its pixels find their terms among the convolution's results.
    fn axis(self) -> PatchAxis {
        let Slide {
            stride, dilation, ..
        } = self.slide;
        let distance =
            (self.pixel + self.slide.overhang) as isize - (self.first_tap * dilation) as isize;
        PatchAxis {
            positions: (self.slide.len - self.pixel).div_ceil(stride),
            taps: self.taps(),
            first: distance / stride as isize,
            step: 1,
            reach: -((self.tap_step * dilation / stride) as isize),
            limit: self.slide.positions,
        }
    }
}

impl Operand {
    /// One `float32` matrix whose rows are `stride` apart.
    pub fn strided(data: Pointer, sizes: [usize; 2], stride: usize) -> Self {
        Self::matrices(data, DType::F32, sizes, stride, Broadcast::none())
    }

    pub(super) fn matrices(
        data: Pointer,
        dtype: DType,
        [outers, inners]: [usize; 2],
        stride: usize,
        batches: Broadcast,
    ) -> Self {
        Self {
            data,
            dtype,
            run: inners | stride | (data.bytes / dtype.size()),
            outers,
            rest: fields![inners as u32, stride as u32, batches],
        }
    }

    /// A tensor as one matrix whose columns are its last axis.
    pub fn flat(Stored { data, spec }: Stored) -> Self {
        let [rows, columns, _] = spec.shape.around(3..4);
        Self::matrices(
            data,
            spec.dtype,
            [rows, columns],
            columns,
            Broadcast::none(),
        )
    }

    /// Images, as a row for each position of a window.
    pub fn patches(images: Stored, slides: [Slide; 2]) -> Self {
        let axis = |slide: Slide| PatchAxis {
            positions: slide.positions,
            taps: slide.taps,
            first: -(slide.overhang as isize),
            step: slide.stride,
            reach: slide.dilation as isize,
            limit: slide.len,
        };
        Self::along(images, slides.map(axis))
    }

    /// The gradient of a convolution's results, as a row for each pixel of these phases of its images.
    pub fn phase_patches(gradient: Stored, [down, across]: [Phase; 2], channels: usize) -> Self {
        let mut operand = Self::along(gradient, [down.axis(), across.axis()]);
        let row = across.slide.len * channels;
        let results = [
            down.pixel * row + across.pixel * channels,
            down.slide.len * row,
            down.slide.stride * row,
            across.slide.stride * channels,
        ];
        results
            .into_iter()
            .for_each(|elements| operand.rest.push(elements as u32));
        operand
    }

    fn along(Stored { data, spec }: Stored, [down, across]: [PatchAxis; 2]) -> Self {
        let axis = |axis: PatchAxis| {
            fields![
                Divisor(axis.positions),
                axis.first as i32,
                axis.step as i32,
                axis.reach as i32,
                axis.limit as u32
            ]
        };
        let shape = spec.shape;
        let channels = shape[3];
        Self {
            data,
            dtype: spec.dtype,
            run: channels,
            outers: shape[0] * down.positions * across.positions,
            rest: fields![
                (down.taps * across.taps * channels) as u32,
                (shape[1] * shape[2] * channels) as u32,
                (shape[2] * channels) as u32,
                Divisor(channels),
                Divisor(across.taps),
                axis(down),
                axis(across),
            ],
        }
    }

    /// The taps of a convolution's kernel that meet these phases, with a row for each channel. Also its depth.
    pub fn filters(Stored { data, spec }: Stored, [down, across]: [Phase; 2]) -> (Self, usize) {
        let [_, channels, filters] = spec.shape.around(2..3);
        let tap = channels * filters;
        let line = across.slide.taps * tap;
        let depth = down.taps() * across.taps() * filters;
        let first = if depth > 0 {
            down.first_tap * line + across.first_tap * tap
        } else {
            0
        };
        let operand = Self {
            data: data.place.plus(data.bytes + first * spec.dtype.size()),
            dtype: spec.dtype,
            run: filters,
            outers: channels,
            rest: fields![
                depth as u32,
                (down.tap_step * line) as u32,
                (across.tap_step * tap) as u32,
                Divisor(filters),
                Divisor(across.taps())
            ],
        };
        (operand, depth)
    }

    /// Whether it is `float32` that can be loaded four at a time.
    pub fn is_plain(&self) -> bool {
        self.dtype == DType::F32 && self.run.is_multiple_of(4)
    }

    /// As a kernel takes it that loads `vector` elements at a time where it can.
    pub fn arguments(&self, in_bfloat16: bool, vector: usize) -> Arguments {
        let precision = match self.dtype {
            DType::BF16 => AS_BFLOAT16,
            DType::F32 if in_bfloat16 => ROUNDED_TO_BFLOAT16,
            DType::F32 => 0,
            other => unreachable!("the core gives a product no {other}"),
        };
        let access = precision
            | if self.run.is_multiple_of(vector) {
                0
            } else {
                SINGLY
            };
        fields![self.data, access, self.outers as u32, self.rest.clone()]
    }
}
