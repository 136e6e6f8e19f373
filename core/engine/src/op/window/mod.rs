//! Operations that slide a window over `float32` images of shape `[batch, height, width,
//! channels]`.

mod conv;
mod pool;

pub use conv::{Conv, ConvInputGradient, ConvKernelGradient, Depthwise, DepthwisePart};
pub use pool::{MaxPool, MaxPoolGradient};

use super::{Attribute, Visit};
use crate::{
    error::Result,
    shape::{Shape, Size, Sizes},
};

/// The most pixels that a window may span, or move by.
const MOST_PIXELS: usize = 1 << 15;

/// What a window does at the edge of an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding {
    /// It stays inside, so the output shrinks.
    #[default]
    Valid,
    /// It overhangs, so that a stride of one keeps the size. An odd overhang is larger at the end.
    Same,
    /// It overhangs only at the start, so that no output depends on a later step.
    Causal,
}

/// How a window moves over an image. Pairs are `[down, across]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// The pixels that it reads.
    pub size: [usize; 2],
    /// How far it moves.
    pub strides: [usize; 2],
    /// The distance between the pixels that it reads.
    pub dilation: [usize; 2],
    /// What it does at the edges.
    pub padding: Padding,
}

impl Window {
    /// A window that moves one pixel at a time and stays inside the image.
    pub fn new(size: [usize; 2]) -> Self {
        Self {
            size,
            strides: [1, 1],
            dilation: [1, 1],
            padding: Padding::Valid,
        }
    }

    /// Sets how far it moves.
    #[must_use]
    pub fn strides(self, strides: [usize; 2]) -> Self {
        Self { strides, ..self }
    }

    /// Sets the distance between the pixels that it reads.
    #[must_use]
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// Sets what it does at the edges.
    #[must_use]
    pub fn padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }

    /// The pixels from its first to its last, along `axis`.
    pub(crate) fn span(&self, axis: usize) -> usize {
        (self.size[axis] - 1) * self.dilation[axis] + 1
    }

    /// The number of its positions along `axis` of an image `len` long.
    fn positions(&self, axis: usize, len: Size) -> Size {
        let stride = self.strides[axis];
        match self.padding {
            Padding::Valid => (len - self.span(axis)) / stride + 1,
            Padding::Same | Padding::Causal => (len + (stride - 1)) / stride,
        }
    }

    /// The number of positions along `axis` of an image `len` long, and the overhang before the
    /// first.
    pub(crate) fn place(&self, axis: usize, len: usize) -> (usize, usize) {
        let positions = self.positions(axis, len.into()).shown();
        let span = self.span(axis);
        let overhang = match self.padding {
            Padding::Valid => 0,
            Padding::Causal => span - 1,
            Padding::Same => ((positions - 1) * self.strides[axis] + span).saturating_sub(len) / 2,
        };
        (positions, overhang)
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, pair) in [
            ("size", self.size),
            ("strides", self.strides),
            ("dilation", self.dilation),
        ] {
            ensure!(
                pair.iter().all(|n| (1..=MOST_PIXELS).contains(n)),
                Argument,
                "a window's {name} must be from 1 to {MOST_PIXELS}, not {pair:?}"
            );
        }
        let spans = [self.span(0), self.span(1)];
        ensure!(
            spans[0].max(spans[1]) <= MOST_PIXELS,
            Argument,
            "a dilated window may span at most {MOST_PIXELS} pixels, not {spans:?}"
        );
        Ok(())
    }

    /// The shape that sliding over `images` gives, with as many channels.
    fn slide(&self, images: &Sizes) -> Result<Sizes> {
        self.check()?;
        let [_, height, width, channels] = *images.shape() else {
            bail!(
                Shape,
                "images must have shape [batch, height, width, channels], not {images}";
                "for images with no channel axis, use expand_dims(-1)"
            );
        };
        let spans = [self.span(0), self.span(1)];
        let least = if self.padding == Padding::Valid {
            spans
        } else {
            [1, 1]
        };
        ensure!(
            height >= least[0] && width >= least[1] && channels > 0,
            Shape,
            "a window spanning {spans:?} does not fit in images of shape {images}";
            "use padding \"same\", a smaller window, or fewer layers that shrink the image"
        );
        images.splice(
            1..3,
            [0, 1].map(|axis| self.positions(axis, images.get(1 + axis))),
        )
    }

    fn attributes(&mut self, visit: Visit) -> Result<()> {
        visit("size", Attribute::Pair(&mut self.size))?;
        visit("strides", Attribute::Pair(&mut self.strides))?;
        visit("dilation", Attribute::Pair(&mut self.dilation))?;
        visit("padding", Attribute::Padding(&mut self.padding))
    }
}

/// How a window moves along one axis of an image, for a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Slide {
    /// The image's pixels.
    pub len: usize,
    /// The pixels that the window reads.
    pub taps: usize,
    /// How far it moves.
    pub stride: usize,
    /// The distance between its taps.
    pub dilation: usize,
    /// The places where it stops.
    pub positions: usize,
    /// The pixels by which it sticks out at the first.
    pub overhang: usize,
}

impl Slide {
    /// How `window` moves down and across `images`, which its operation's shape rule has accepted.
    pub fn both(window: &Window, images: &Shape) -> [Self; 2] {
        [0, 1].map(|axis| {
            let len = images[1 + axis];
            let (positions, overhang) = window.place(axis, len);
            Self {
                len,
                taps: window.size[axis],
                stride: window.strides[axis],
                dilation: window.dilation[axis],
                positions,
                overhang,
            }
        })
    }
}
