//! Keras's `image_dataset_from_directory`: a folder of images for each class, decoded as they are
//! needed.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nnscript_core::train::Data;
use nnscript_core::{DType, Engine};
use nnscript_io::formats::folder::Kind;
use nnscript_io::formats::image::{self, Filter, Resize};
use nnscript_nn::binding::{Order, data_from_loader};

use super::folders::{Files, from_directory};
use super::prefetch::Ahead;
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::data::files::room;
use crate::bindings::data::images::{channels, resize};
use crate::fault::Result;

const USUAL_SIDE: usize = 256;
/// The batches that are decoded ahead are at most this many, and beyond the first take at most this
/// much.
const MOST_BATCHES_AHEAD: usize = 16;
const MOST_BYTES_AHEAD: usize = 256_000_000;

pub(super) fn dataset_function() -> Function {
    function(
        "image_dataset_from_directory(dir, #{ labels: \"inferred\", label_mode: \"int\", \
         class_names, color_mode: \"rgb\", batch_size: 32, image_size, shuffle: true, seed, \
         validation_split, subset, interpolation: \"bilinear\", crop_to_aspect_ratio: false })",
        "The images in a folder for each class, as `float32` from 0 to 255, by default 256 by 256. \
         They are decoded ahead of the step.",
        |call| {
            let resize = resize(
                call,
                "image_size",
                [USUAL_SIDE; 2],
                "crop_to_aspect_ratio",
                Filter::Bilinear,
            )?;
            let channels = channels(call)?;
            from_directory(call, Kind::Images, move |files, engine| {
                data(files, engine, resize, channels)
            })
        },
    )
}

/// The data for one use. Its threads and its buffer end with it.
fn data(files: &Files, engine: &Engine, resize: Resize, channels: usize) -> Result<Data> {
    let room = room(engine);
    let paths = Arc::clone(&files.paths);
    let samples = paths.len();
    let image_bytes = (resize.height * resize.width).saturating_mul(channels * size_of::<f32>());
    let decode = move |order: Order, positions: Range<usize>, is_unwanted: &AtomicBool| {
        let mut bytes = image::zeroed(image_bytes.saturating_mul(positions.len()), room)?;
        for (position, bytes) in positions
            .zip(bytes.chunks_exact_mut(image_bytes))
            .take_while(|_| !is_unwanted.load(Relaxed))
        {
            let image = image::read(&paths[order.sample(position)], channels, room)?;
            let mut places = bytes.as_chunks_mut().0.iter_mut();
            resize.apply(&image, |value| {
                places
                    .next()
                    .into_iter()
                    .for_each(|place| *place = value.to_le_bytes())
            });
        }
        Ok::<_, nnscript_core::Error>(bytes)
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let affordable = room.unwrap_or(usize::MAX).min(MOST_BYTES_AHEAD)
        / image_bytes.saturating_mul(files.batch_size.clamp(1, samples));
    let ahead = RefCell::new(Ahead::new(
        cores.min(affordable).clamp(1, MOST_BATCHES_AHEAD),
        decode,
    ));

    let files = files.clone();
    let engine = engine.clone();
    let batch = move |rows: &[usize], pixels: &[u8]| {
        let shape = [rows.len(), resize.height, resize.width, channels];
        files.batch(engine.tensor_from_bytes(shape, DType::F32, pixels)?, rows)
    };
    let empty = batch(&[], &[])?;
    let load = move |order: Order, positions: Range<usize>| {
        let rows = Vec::from_iter(positions.clone().map(|position| order.sample(position)));
        batch(&rows, &ahead.borrow_mut().take(order, positions)?)
    };
    Ok(data_from_loader(empty, samples, load)?)
}
