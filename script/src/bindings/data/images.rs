//! Single images, to and from tensors.

use std::path::PathBuf;

use nnscript_core::config::Value;
use nnscript_core::{DType, Tensor};
use nnscript_io::formats::image::{self, Filter, Image, MAX_PIXELS, Resize};
use nnscript_io::formats::open;
use nnscript_nn::binding::choose;

use super::files::room;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Fault, Result};

pub(crate) fn functions() -> [Function; 2] {
    [
        function(
            "load_img(path, color_mode = \"rgb\", target_size = (), interpolation = \"nearest\", \
             keep_aspect_ratio = false)",
            "A PNG or JPEG as `uint8` of shape `[height, width, channels]`.",
            load,
        ),
        function(
            "save_img(path, x, #{ scale: true, quality })",
            "Writes a PNG or JPEG. As in Keras, `scale` stretches the values to run from 0 to 255.",
            save,
        ),
    ]
}

/// The one of `choices` that the argument `name` names.
pub(crate) fn choice<T: Clone>(call: &Call, name: &str, choices: &[(&str, T)]) -> Result<T> {
    Ok(choose(name, &Value::Text(call.get(name)?), choices)?)
}

pub(crate) fn channels(call: &Call) -> Result<usize> {
    choice(
        call,
        "color_mode",
        &[("grayscale", 1), ("rgb", 3), ("rgba", 4)],
    )
}

/// The resizing that the arguments of these names ask for. Its size is `usual` unless they give
/// one.
pub(crate) fn resize(
    call: &Call,
    size: &str,
    usual: [usize; 2],
    crops: &str,
    bilinear: Filter,
) -> Result<Resize> {
    let filter = choice(
        call,
        "interpolation",
        &[("nearest", Filter::Nearest), ("bilinear", bilinear)],
    )?;
    match *call
        .get::<Option<Vec<usize>>>(size)?
        .unwrap_or(usual.into())
    {
        [height, width]
            if (1..=MAX_PIXELS).contains(&(height as u64).saturating_mul(width as u64)) =>
        {
            Ok(Resize {
                height,
                width,
                filter,
                crops: call.get(crops)?,
            })
        }
        ref other => Err(call.misuse(format!(
            "{size} must be [height, width], with 1 to {MAX_PIXELS} pixels in all, not {other:?}"
        ))),
    }
}

fn load(call: &Call) -> Result<Tensor> {
    let path = call.get::<PathBuf>("path")?;
    let channels = channels(call)?;
    // For its advice on a path that leads nowhere.
    open(&path)?;
    let image = image::read(&path, channels, room(call.engine()))?;
    let resize = resize(
        call,
        "target_size",
        [image.height, image.width],
        "keep_aspect_ratio",
        Filter::Antialiased,
    )?;
    let Resize { height, width, .. } = resize;
    let pixels = if [height, width] == [image.height, image.width] {
        image.pixels
    } else {
        let mut pixels = image::zeroed(height * width * channels, room(call.engine()))?;
        pixels.clear();
        resize.apply(&image, |value| pixels.push(value.round() as u8));
        pixels
    };
    Ok(call
        .engine()
        .tensor_from_bytes([height, width, channels], DType::U8, &pixels)?)
}

fn save(call: &Call) -> Result<()> {
    let path = call.get::<PathBuf>("path")?;
    let x = call.get::<Tensor>("x")?;
    let (height, width, channels) = match *x.shape() {
        [height, width] if x.size() > 0 => (height, width, 1),
        [height, width, channels @ (1 | 3 | 4)] if x.size() > 0 => (height, width, channels),
        _ => {
            return Err(Fault::shape(format!(
                "an image has the shape [height, width] or [height, width, 1, 3 or 4], not {}",
                x.shape()
            ))
            .help("take one image out of a batch with x[0]"));
        }
    };
    let quality = match call.get::<Option<usize>>("quality")? {
        Some(quality @ (0 | 101..)) => {
            return Err(call.misuse(format!("quality runs from 1 to 100, and is not {quality}")));
        }
        quality => quality.map(|quality| quality as u8),
    };
    let values = x.to_vec::<f32>()?;
    if let Some(value) = values.iter().find(|value| !value.is_finite()) {
        return Err(Fault::argument(format!(
            "an image cannot have the value {value}"
        )));
    }
    let (low, high) = values
        .iter()
        .fold((f32::MAX, f32::MIN), |(low, high), &value| {
            (low.min(value), high.max(value))
        });
    let pixels = match call.get("scale")? {
        true if low == high => vec![0; values.len()],
        true => values
            .iter()
            .map(|value| ((value - low) / (high - low) * 255.0) as u8)
            .collect(),
        false if low >= 0.0 && high < 256.0 => values.iter().map(|&value| value as u8).collect(),
        false => {
            return Err(Fault::argument(format!(
                "an image's values run from 0 to 255, but these run from {low} to {high}"
            ))
            .help("clip them, or leave scale as true"));
        }
    };
    Ok(image::write(
        &path,
        &Image {
            height,
            width,
            channels,
            pixels,
        },
        quality,
    )?)
}
