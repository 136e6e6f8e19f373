//! PNG and JPEG images, as rows of eight-bit pixels. Nothing here touches the engine, so any thread
//! can decode.

mod resize;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::path::Path;

use nnscript_core::Result;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

pub use self::resize::{Filter, Resize};
use super::input::{BEST_PACKING_RATIO, cut_short, wrong_format};
use super::{check_room, extension, in_file, malformed, unwritable, write_whole};

/// The most pixels that an image may have.
pub const MAX_PIXELS: u64 = 120_000_000;
/// A JPEG spends at least a bit on each block of 64 pixels.
const MOST_JPEG_PIXELS_A_BYTE: u64 = 8 * 64;
/// What the PNG decoder may take for itself: a row, and chunks such as the palette.
const PNG_WORKSPACE_BYTES: usize = 64 << 20;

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

pub(super) fn decode(
    mut file: impl BufRead + Seek,
    length: u64,
    room: Option<usize>,
) -> Result<Image> {
    let head = file.fill_buf().map_err(malformed)?;
    if head.starts_with(b"\x89PNG") {
        png(file, length, room)
    } else if head.starts_with(b"\xff\xd8") {
        jpeg(file, length, room)
    } else {
        let expected = "a PNG or JPEG image";
        let what = match head {
            [] => ": it is empty",
            [b'B', b'M', ..] => ": it is a BMP image",
            [b'R', b'I', b'F', b'F', ..] => ": it is a WebP image",
            [_, _, _, _, b'f', b't', b'y', b'p', ..] => ": it is a HEIC or AVIF image",
            _ => "",
        };
        Err(wrong_format(head, expected).unwrap_or_else(|| {
            malformed(format!("it is not {expected}{what}")).with_help("convert it, or remove it")
        }))
    }
}

fn png(file: impl BufRead + Seek, length: u64, room: Option<usize>) -> Result<Image> {
    let broken = |error| cut_short(format!("it is not a whole PNG image: {error}"));
    let mut decoder = png::Decoder::new_with_limits(
        file,
        png::Limits {
            bytes: PNG_WORKSPACE_BYTES,
        },
    );
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let header = decoder.read_header_info().map_err(broken)?;
    let size = [header.height, header.width].map(|size| size as usize);
    check_claim(
        size,
        length,
        8 * BEST_PACKING_RATIO / header.bits_per_pixel() as u64,
    )?;
    let mut reader = decoder.read_info().map_err(broken)?;
    let mut image = Image::blank(size, reader.output_color_type().0.samples(), room)?;
    reader.next_frame(&mut image.pixels).map_err(broken)?;
    Ok(image)
}

fn jpeg(file: impl BufRead + Seek, length: u64, room: Option<usize>) -> Result<Image> {
    let broken = |error: zune_jpeg::errors::DecodeErrors| {
        cut_short(format!(
            "it is not a whole JPEG image: {}",
            error.to_string().trim()
        ))
    };
    // Cameras leave stray bytes between the headers, but a error among the pixels would turn them
    // grey.
    let options = DecoderOptions::default()
        .set_max_width(u16::MAX.into())
        .set_max_height(u16::MAX.into());
    let mut decoder = JpegDecoder::new_with_options(file, options.set_strict_mode(false));
    decoder.decode_headers().map_err(broken)?;
    let (width, height) = decoder.output_dimensions().unwrap_or_default();
    check_claim([height, width], length, MOST_JPEG_PIXELS_A_BYTE)?;
    let colors = if decoder.input_colorspace() == Some(ColorSpace::Luma) {
        ColorSpace::Luma
    } else {
        ColorSpace::RGB
    };
    decoder.set_options(
        options
            .set_strict_mode(true)
            .jpeg_set_out_colorspace(colors),
    );
    if decoder.buffers_all_coefficients() == Some(true) {
        // A progressive image is first gathered as coefficients, of two bytes each.
        check_room(3 * height * width * colors.num_components(), room, "pixels")?;
    }
    let mut image = Image::blank([height, width], colors.num_components(), room)?;
    decoder.decode_into(&mut image.pixels).map_err(broken)?;
    Ok(image)
}

fn check_claim([height, width]: [usize; 2], length: u64, most_pixels_a_byte: u64) -> Result<()> {
    let pixels = height as u64 * width as u64;
    let claim = format!("its header claims {width} by {height} pixels");
    match pixels {
        0 => Err(cut_short(claim)),
        _ if pixels > MAX_PIXELS => Err(malformed(format!(
            "{claim}, and the limit is {MAX_PIXELS} in all"
        ))
        .with_help("scale it down, or cut it into tiles")),
        _ if pixels > length.saturating_mul(most_pixels_a_byte) => Err(cut_short(format!(
            "{claim}, which its {length} bytes cannot hold"
        ))),
        _ => Ok(()),
    }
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
