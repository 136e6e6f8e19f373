//! Decoding an image by what its first bytes say that it is, after checking the size that it claims.

use std::io::{BufRead, Seek};

use image::ImageDecoder;
use image::codecs::bmp::BmpDecoder;
use nnscript_core::Result;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{Image, MAX_PIXELS};
use crate::formats::input::{BEST_PACKING_RATIO, cut_short, wrong_format};
use crate::formats::{check_room, malformed};

/// Two bytes can stand for a run of 255 pixels, or for the rest of a blank row.
const MOST_BMP_PIXELS_A_BYTE: u64 = 4096;
/// A code of 12 bits stands for at most 4096 pixels.
const MOST_GIF_PIXELS_A_BYTE: u64 = 4096;
/// A JPEG spends at least a bit on each block of 64 pixels.
const MOST_JPEG_PIXELS_A_BYTE: u64 = 8 * 64;
/// What the PNG decoder may take for itself: a row, and chunks such as the palette.
const PNG_WORKSPACE_BYTES: usize = 64 << 20;

pub(in crate::formats) fn decode(
    mut file: impl BufRead + Seek,
    length: u64,
    room: Option<usize>,
) -> Result<Image> {
    let head = file.fill_buf().map_err(malformed)?;
    let what = match head {
        [0x89, b'P', b'N', b'G', ..] => return png(file, length, room),
        [0xff, 0xd8, ..] => return jpeg(file, length, room),
        [b'B', b'M', ..] => return bmp(file, length, room),
        [b'G', b'I', b'F', b'8', ..] => return gif(file, length, room),
        [
            b'R',
            b'I',
            b'F',
            b'F',
            _,
            _,
            _,
            _,
            b'W',
            b'E',
            b'B',
            b'P',
            ..,
        ] => return webp(file, room),
        [] => ": it is empty",
        [_, _, _, _, b'f', b't', b'y', b'p', ..] => ": it is a HEIC or AVIF image",
        _ => "",
    };
    let expected = "a PNG, JPEG, BMP, GIF or WebP image";
    Err(wrong_format(head, expected).unwrap_or_else(|| {
        malformed(format!("it is not {expected}{what}")).with_help("convert it, or remove it")
    }))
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
    // Cameras leave stray bytes between the headers, but an error among the pixels would turn them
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

fn bmp(file: impl BufRead + Seek, length: u64, room: Option<usize>) -> Result<Image> {
    let broken = |error| cut_short(format!("it is not a whole BMP image: {error}"));
    let decoder = BmpDecoder::new(file).map_err(broken)?;
    let (width, height) = decoder.dimensions();
    let size = [height as usize, width as usize];
    check_claim(size, length, MOST_BMP_PIXELS_A_BYTE)?;
    let mut image = Image::blank(size, decoder.color_type().channel_count().into(), room)?;
    decoder.read_image(&mut image.pixels).map_err(broken)?;
    Ok(image)
}

/// The first frame. What that leaves uncovered is transparent.
fn gif(file: impl BufRead, length: u64, room: Option<usize>) -> Result<Image> {
    let broken = |error| cut_short(format!("it is not a whole GIF image: {error}"));
    let mut options = gif::DecodeOptions::new();
    options.set_color_output(gif::ColorOutput::RGBA);
    options.set_memory_limit(gif::MemoryLimit::Unlimited);
    let mut decoder = options.read_info(file).map_err(broken)?;
    let screen = [decoder.height(), decoder.width()].map(usize::from);
    let Some(frame) = decoder.next_frame_info().map_err(broken)? else {
        return Err(cut_short("it is a GIF image with no frame".to_owned()));
    };
    let [top, left, height, width] =
        [frame.top, frame.left, frame.height, frame.width].map(usize::from);
    // Some programs write a screen that is smaller than its frame.
    let size = [screen[0].max(top + height), screen[1].max(left + width)];
    for claimed in [[height, width], size] {
        check_claim(claimed, length, MOST_GIF_PIXELS_A_BYTE)?;
    }
    let mut frame = Image::blank([height, width], 4, room)?;
    decoder
        .read_into_buffer(&mut frame.pixels)
        .map_err(broken)?;
    if size == [height, width] {
        return Ok(frame);
    }
    let mut image = Image::blank(size, 4, room)?;
    let rows = image.pixels.chunks_exact_mut(4 * size[1]).skip(top);
    for (row, pixels) in rows.zip(frame.pixels.chunks_exact(4 * width)) {
        row[4 * left..][..pixels.len()].copy_from_slice(pixels);
    }
    Ok(image)
}

/// The first frame.
fn webp(file: impl BufRead + Seek, room: Option<usize>) -> Result<Image> {
    let broken = |error| cut_short(format!("it is not a whole WebP image: {error}"));
    let mut decoder = image_webp::WebPDecoder::new(file).map_err(broken)?;
    let (width, height) = decoder.dimensions();
    let size = [height as usize, width as usize];
    // A lossless image of one colour takes a few bytes, whatever its size.
    check_claim(size, 1, MAX_PIXELS)?;
    // The decoder has a copy of its own.
    check_room(2 * 4 * size[0] * size[1], room, "pixels")?;
    let mut image = Image::blank(size, if decoder.has_alpha() { 4 } else { 3 }, room)?;
    decoder.read_image(&mut image.pixels).map_err(broken)?;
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
