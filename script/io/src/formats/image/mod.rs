//! Images, as rows of eight-bit pixels. Nothing here touches the engine, so any thread can decode.

mod decoders;
mod resize;

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use nnscript_core::Result;

pub(super) use self::decoders::decode;
pub use self::resize::{Filter, Resize};
use super::{check_room, extension, in_file, malformed, unwritable, write_whole};

/// The most pixels that an image may have.
pub const MAX_PIXELS: u64 = 120_000_000;

/// An image with 8 bits for each channel.
pub struct Image {
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
    /// Grey, grey and alpha, RGB or RGBA.
    pub channels: usize,
    /// The values, in the order `[height, width, channels]`.
    pub pixels: Vec<u8>,
}

/// Reads an image by what it holds, whatever its name says. It may take `room` bytes, if that is
/// given.
pub fn read(path: &Path, channels: usize, room: Option<usize>) -> Result<Image> {
    let read = || {
        let file = File::open(path).map_err(malformed)?;
        let length = file.metadata().map_err(malformed)?.len();
        decode(BufReader::new(file), length, room)?.with_channels(channels)
    };
    read().map_err(in_file(path))
}

/// Zeros, or an error if there is no memory for them.
pub fn zeroed(count: usize, room: Option<usize>) -> Result<Vec<u8>> {
    check_room(count, room, "pixels").map(|()| vec![0; count])
}

impl Image {
    fn blank([height, width]: [usize; 2], channels: usize, room: Option<usize>) -> Result<Self> {
        Ok(Self {
            height,
            width,
            channels,
            pixels: zeroed(height * width * channels, room)?,
        })
    }

    /// Converts as Pillow does: alpha is dropped or made opaque, and grey is ITU-R 601's luma.
    fn with_channels(self, channels: usize) -> Result<Self> {
        if channels == self.channels {
            return Ok(self);
        }
        let mut image = Self::blank([self.height, self.width], channels, None)?;
        for (from, to) in self
            .pixels
            .chunks_exact(self.channels)
            .zip(image.pixels.chunks_exact_mut(channels))
        {
            let rgba = match *from {
                [grey] => [grey, grey, grey, u8::MAX],
                [grey, alpha] => [grey, grey, grey, alpha],
                _ => [
                    from[0],
                    from[1],
                    from[2],
                    from.get(3).copied().unwrap_or(u8::MAX),
                ],
            };
            let [red, green, blue, _] = rgba.map(u32::from);
            match to {
                [grey] => {
                    *grey = ((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16) as u8
                }
                _ => to.copy_from_slice(&rgba[..channels]),
            }
        }
        Ok(image)
    }
}

/// Writes an image of 1, 3 or 4 channels in the format that the name says. `quality` is for JPEG.
pub fn write(path: &Path, image: &Image, quality: Option<u8>) -> Result<()> {
    const USUAL_QUALITY: u8 = 75;
    let Image {
        height,
        width,
        channels,
        ref pixels,
    } = *image;
    let is_packed = super::is_named_gz(path);
    match (extension(path).as_str(), quality) {
        ("png", Some(_)) => Err(unwritable(path, "PNG loses nothing, so it has no quality")
            .with_help("leave quality out")),
        ("png", None) if !is_packed => write_whole(path, |file| {
            let mut encoder = png::Encoder::new(file, width as u32, height as u32);
            encoder.set_color(match channels {
                1 => png::ColorType::Grayscale,
                3 => png::ColorType::Rgb,
                _ => png::ColorType::Rgba,
            });
            let mut writer = encoder.write_header()?;
            writer.write_image_data(pixels)?;
            Ok(writer.finish()?)
        }),
        ("jpg" | "jpeg", _) if !is_packed => {
            let (Ok(width), Ok(height)) = (u16::try_from(width), u16::try_from(height)) else {
                return Err(unwritable(
                    path,
                    format!(
                        "a JPEG's sides end at {}, and it is {width} by {height}",
                        u16::MAX
                    ),
                ));
            };
            let colors = match channels {
                1 => jpeg_encoder::ColorType::Luma,
                3 => jpeg_encoder::ColorType::Rgb,
                _ => {
                    return Err(unwritable(path, "JPEG has no alpha channel")
                        .with_help("save it as .png, or keep three channels"));
                }
            };
            write_whole(path, |file| {
                let encoder = jpeg_encoder::Encoder::new(file, quality.unwrap_or(USUAL_QUALITY));
                encoder
                    .encode(pixels, width, height, colors)
                    .map_err(io::Error::other)
            })
        }
        _ => Err(unwritable(path, "its name does not say which format")
            .with_help("end it with .png or .jpg")),
    }
}
