//! Convolution, pooling and resizing as functions, with channels last.

use nnscript_core::{Padding, Tensor, Window, ops};

use crate::bindings::calls::call::Call;
use crate::bindings::calls::classes::setting;
use crate::bindings::calls::convert::{Count, OneOrMore};
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "t.extract_patches(size, strides = (), dilation_rate = 1, padding = \"valid\")",
            "The pixels under each position of a window, as `[batch, rows, columns, values]`. By default the patches \
             lie side by side.",
            |call| {
                let size = pair(call, "size", false)?;
                let window =
                    window(call, size, size, false)?.dilation(pair(call, "dilation_rate", false)?);
                Ok(ops::extract_patches(&call.tensor()?, window)?)
            },
        ),
        function(
            "t.conv(kernel, strides = 1, padding = \"valid\", #{ dilation_rate: 1 })",
            "Convolves sequences or images with a kernel of `Conv1D`'s or `Conv2D`'s shape.",
            |call| convolve(call, Tensor::conv2d),
        ),
        function(
            "t.conv_transpose(kernel, strides = 1, padding = \"valid\", #{ dilation_rate: 1 })",
            "The same for `Conv1DTranspose` and `Conv2DTranspose`.",
            |call| convolve(call, Tensor::conv2d_transpose),
        ),
        function(
            "t.max_pool(pool_size, strides = (), padding = \"valid\")",
            "The largest value in each window of sequences or images.",
            |call| pool(call, Tensor::max_pool2d),
        ),
        function(
            "t.average_pool(pool_size, strides = (), padding = \"valid\")",
            "The mean of each window.",
            |call| pool(call, ops::average_pool2d),
        ),
        function(
            "t.resize(size, interpolation = \"bilinear\")",
            "Images at `[height, width]`. It may also be `\"nearest\"`.",
            |call| {
                let Ok(sizes) = <[Count; 2]>::try_from(call.get::<Vec<Count>>("size")?) else {
                    return Err(call.misuse("size must be [height, width]"));
                };
                let interpolation = setting(call, "interpolation", &call.get("interpolation")?)?;
                Ok(ops::resize(
                    &call.tensor()?,
                    sizes.map(|count| count.0),
                    interpolation,
                )?)
            },
        ),
    ]
}

/// An option with a number for each axis of an image. A sequence is an image with one line.
fn pair(call: &Call, name: &str, is_sequence: bool) -> Result<[usize; 2]> {
    match call.get::<OneOrMore<usize>>(name)?.0[..] {
        [along] if is_sequence => Ok([1, along]),
        [both] => Ok([both; 2]),
        [down, across] if !is_sequence => Ok([down, across]),
        _ => Err(call.misuse(format!("{name} must be one number, or one for each axis"))),
    }
}

fn window(
    call: &Call,
    size: [usize; 2],
    usual_strides: [usize; 2],
    is_sequence: bool,
) -> Result<Window> {
    let strides = match call.get::<Option<OneOrMore<usize>>>("strides")? {
        Some(_) => pair(call, "strides", is_sequence)?,
        None => usual_strides,
    };
    let padding = setting(call, "padding", &call.get("padding")?)?;
    if padding == Padding::Causal && call.name() != "conv" {
        return Err(call.misuse("padding \"causal\" is only for conv"));
    }
    Ok(Window::new(size).strides(strides).padding(padding))
}

/// Applies `function` to the call's images or sequences, and tells it which they are.
fn as_images(call: &Call, function: impl Fn(&Tensor, bool) -> Result<Tensor>) -> Result<Tensor> {
    let tensor = call.tensor()?;
    if tensor.rank() == 3 {
        Ok(function(&tensor.expand_dims(1)?, true)?.squeeze_axis(1)?)
    } else {
        function(&tensor, false)
    }
}

fn convolve(
    call: &Call,
    function: fn(&Tensor, &Tensor, Window) -> nnscript_core::Result<Tensor>,
) -> Result<Tensor> {
    as_images(call, |images, is_sequence| {
        let given: Tensor = call.get("kernel")?;
        let kernel = if is_sequence {
            given.expand_dims(0)?
        } else {
            given.clone()
        };
        let [height, width, _, _] = *kernel.shape() else {
            return Err(call.misuse(format!(
                "the kernel needs as many axes as the input, not the shape {}",
                given.shape()
            )));
        };
        let window = window(call, [height, width], [1, 1], is_sequence)?;
        Ok(function(
            images,
            &kernel,
            window.dilation(pair(call, "dilation_rate", is_sequence)?),
        )?)
    })
}

fn pool(
    call: &Call,
    function: fn(&Tensor, Window) -> nnscript_core::Result<Tensor>,
) -> Result<Tensor> {
    as_images(call, |images, is_sequence| {
        let size = pair(call, "pool_size", is_sequence)?;
        Ok(function(images, window(call, size, size, is_sequence)?)?)
    })
}
