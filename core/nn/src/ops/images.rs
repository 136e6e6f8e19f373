//! Functions of sequences, images and volumes, whose channels come last.

use alloc::vec::Vec;

use crate::{
    DType, Padding, Result, Size, Sizes, Tensor, Window, collect::TryVec, ext::TensorExt,
    op::ScatterAdd,
};

choices! {
    /// How a value between pixels is found.
    Interpolation "interpolation" {
        /// From the nearest pixel.
        Nearest "nearest",
        /// From the four around it.
        Bilinear "bilinear",
    }
}

/// Images resampled to this height and width, so that pixel centres line up.
pub fn resize(images: &Tensor, sizes: [Size; 2], interpolation: Interpolation) -> Result<Tensor> {
    ensure!(
        images.rank() >= 3,
        Shape,
        "images must end in the axes [height, width, channels], not have the shape {}",
        images.sizes()
    );
    let [height, width] = sizes;
    let resized = resize_axis(&images.astype(DType::F32)?, -3, height, interpolation)?;
    resize_axis(&resized, -2, width, interpolation)
}

fn resize_axis(
    x: &Tensor,
    axis: isize,
    size: Size,
    interpolation: Interpolation,
) -> Result<Tensor> {
    let len = x.size_of(axis)?;
    let centres = x.engine().count_to(&size)?.add(0.5)?.mul(&len)?.div(size)?;
    if interpolation == Interpolation::Nearest {
        return x.take(&centres.floor()?, axis);
    }
    let last = len - 1;
    let places = centres.sub(0.5)?.clip(0.0, &last)?;
    let below = x.take(&places.floor()?, axis)?;
    let above = x.take(&places.floor()?.add(1)?.minimum(last)?, axis)?;
    let mut fraction = places.sub(places.floor()?)?;
    for _ in axis..-1 {
        fraction = fraction.expand_dims(-1)?;
    }
    above.sub(&below)?.mul(fraction)? + below
}

/// The mean of each window of images. What overhangs the edge does not count.
pub fn average_pool2d(images: &Tensor, window: Window) -> Result<Tensor> {
    ensure!(
        images.rank() == 4,
        Shape,
        "images must have shape [batch, height, width, channels], not {}",
        images.sizes()
    );
    let ones = |sizes: Sizes| images.engine().ones(sizes, DType::F32);
    let total =
        |x: &Tensor| x.depthwise_conv2d(&ones(x.sizes().splice(0..3, window.size)?)?, window);
    total(images)? / total(&ones(images.sizes().with(0, 1)?.with(3, 1)?)?)?
}

/// A window's way along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Slide {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: Padding,
}

impl Slide {
    fn along(window: Window, axis: usize) -> Self {
        Self {
            size: window.size[axis],
            stride: window.strides[axis],
            dilation: window.dilation[axis],
            padding: window.padding,
        }
    }

    fn span(self) -> Result<usize> {
        let Self {
            size,
            stride,
            dilation,
            padding,
        } = self;
        ensure!(
            [size, stride, dilation]
                .iter()
                .all(|n| (1..1 << 15).contains(n))
                && padding != Padding::Causal,
            Argument,
            "a window needs \"valid\" or \"same\" padding, and a size, a stride and a dilation from \
             1 to 32767, not {size}, {stride} and {dilation}"
        );
        Ok((size - 1) * dilation + 1)
    }

    /// `x` with the zeros that the window overhangs on `axis`, and the window's positions there.
    fn padded(self, x: &Tensor, axis: usize) -> Result<(Tensor, Size)> {
        let len = x.sizes().get(axis);
        let span = self.span()?;
        if self.padding == Padding::Valid {
            ensure!(
                span <= x.shape()[axis],
                Shape,
                "a window spanning {span} does not fit in axis {axis} of {}",
                x.sizes();
                "use padding \"same\", or a smaller window"
            );
            return Ok((x.clone(), (len - span) / self.stride + 1));
        }
        let positions = (&len + (self.stride - 1)) / self.stride;
        let overhang = ((&positions - 1) * self.stride + span - len).max(0);
        let mut widths = alloc::vec![[Size::from(0), Size::from(0)]; x.rank()];
        widths[axis] = [&overhang / 2, &overhang - &overhang / 2];
        Ok((x.pad_sized(&widths, 0.0)?, positions))
    }

    /// The entry that each tap reads at each position, of shape `[positions, size]`.
    fn taps(self, like: &Tensor, positions: Size) -> Result<Tensor> {
        let starts = like.engine().count_to(positions)?.mul(self.stride as i64)?;
        starts.expand_dims(1)?
            + like
                .engine()
                .count_to(self.size)?
                .mul(self.dilation as i64)?
    }

    /// With `axis` replaced by two: the window's positions, and its taps.
    fn unfold(self, x: &Tensor, axis: usize) -> Result<Tensor> {
        let (padded, positions) = self.padded(x, axis)?;
        let len = padded.sizes().get(axis).fixed();
        let is_tiling = self.stride == self.size && self.dilation == 1;
        if is_tiling && len.is_some_and(|len| (len as usize).is_multiple_of(self.size)) {
            let sizes = padded
                .sizes()
                .splice(axis..axis + 1, [positions, self.size.into()])?;
            return padded.reshape_to(sizes);
        }
        padded.take(&self.taps(x, positions)?, axis as isize)
    }
}

/// The pixels under each position of `window`, as `[batch, rows, columns, values]`. A patch's values
/// are in the order of its lines, its pixels and their channels.
pub fn extract_patches(images: &Tensor, window: Window) -> Result<Tensor> {
    if images.rank() == 3 {
        return extract_patches(&images.expand_dims(0)?, window)?.squeeze_axis(0);
    }
    ensure!(
        images.rank() == 4,
        Shape,
        "images must have shape [batch, height, width, channels], not {}",
        images.sizes()
    );
    let columns = Slide::along(window, 1).unfold(images, 2)?;
    let columns = merge_axes(&columns, 3)?;
    let patches = Slide::along(window, 0)
        .unfold(&columns, 1)?
        .permute([0, 1, 3, 2, 4])?;
    merge_axes(&patches, 3)
}

/// With `axis` and the next as one.
fn merge_axes(x: &Tensor, axis: usize) -> Result<Tensor> {
    x.reshape_to(
        x.sizes()
            .splice(axis..axis + 2, [x.sizes().product(axis..axis + 2)])?,
    )
}

/// Applies a function of images to each plane of volumes `[batch, depth, height, width, channels]`.
pub(crate) fn on_planes(
    volumes: &Tensor,
    function: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let planes = function(&merge_axes(volumes, 0)?)?;
    planes.reshape_to(planes.sizes().splice(0..1, volumes.sizes().of(0..2))?)
}

/// A convolution of volumes, as one of images whose channels are those of all the planes that the
/// window covers. The kernel is `[depth, height, width, channels, filters]`.
pub(crate) fn conv3d(
    volumes: &Tensor,
    kernel: &Tensor,
    depth: Slide,
    window: Window,
) -> Result<Tensor> {
    let (padded, positions) = depth.padded(volumes, 1)?;
    let taps = depth.taps(volumes, positions)?;
    let planes: Vec<_> = (0..depth.size as isize)
        .map(|tap| padded.take(&taps.index(1, tap)?, 1))
        .try_vec()?;
    let kernel = merge_axes(&kernel.permute([1, 2, 0, 3, 4])?, 2)?;
    on_planes(&Tensor::concatenate(&planes, -1)?, |images| {
        images.conv2d(&kernel, window)
    })
}

/// The transpose of [`conv3d`]. The kernel is `[depth, height, width, filters, channels]`.
pub(crate) fn conv3d_transpose(
    volumes: &Tensor,
    kernel: &Tensor,
    depth: Slide,
    window: Window,
) -> Result<Tensor> {
    let filters = kernel.shape()[3];
    let kernel = merge_axes(&kernel.permute([1, 2, 0, 3, 4])?, 2)?;
    let spread = on_planes(volumes, |images| images.conv2d_transpose(&kernel, window))?;
    let by_tap = spread
        .reshape_to(spread.sizes().splice(4..5, [depth.size, filters])?)?
        .permute([0, 1, 4, 2, 3, 5])?;

    // Each plane adds to those that its window covers.
    let planes = volumes.sizes().get(1);
    let overhang = depth.span()?.saturating_sub(depth.stride);
    let len = &planes * depth.stride;
    let scatter = ScatterAdd {
        axis: 1,
        len: &len + overhang,
    };
    let whole = by_tap
        .astype(DType::F32)?
        .apply_with(scatter, &[&depth.taps(volumes, planes)?])?;
    if depth.padding == Padding::Valid {
        return Ok(whole);
    }
    whole.slice_sized(1, (overhang / 2).into(), Some(len + overhang / 2))
}
