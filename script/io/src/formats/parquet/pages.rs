//! The pages of one column in one row group, unpacked.
//!
//! The `parquet` crate would unpack zstd with a C library, and to whatever size a page claims. So it is
//! told that the pages are not compressed, and they are unpacked here.

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use parquet::basic::CompressionCodec;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::broken;
use crate::formats::malformed;

/// A byte of LZ4 stands for at most this many.
const BEST_LZ4_RATIO: usize = 255;

/// Unpacks a page to at most so many bytes.
type Unpack = fn(&[u8], usize) -> Result<Vec<u8>>;

pub(super) struct Pages {
    packed: SerializedPageReader<Bytes>,
    unpack: Option<Unpack>,
    /// Of the size that the file's footer gives for all of them.
    bytes_left: usize,
    rows: usize,
}

impl Pages {
    pub fn new(
        file: &Arc<Bytes>,
        chunk: &ColumnChunkMetaData,
        rows: usize,
    ) -> nnscript_core::Result<Self> {
        let unpack: Option<Unpack> = match chunk.compression_codec() {
            CompressionCodec::UNCOMPRESSED => None,
            CompressionCodec::SNAPPY => Some(snappy),
            CompressionCodec::GZIP => Some(|packed, most| up_to(MultiGzDecoder::new(packed), most)),
            CompressionCodec::ZSTD => Some(zstd),
            CompressionCodec::LZ4_RAW => Some(lz4),
            other => {
                return Err(
                    malformed(format!("its compression {other} is not implemented"))
                        .with_help("save it with snappy, zstd, gzip or lz4"),
                );
            }
        };
        let start = chunk
            .dictionary_page_offset()
            .unwrap_or(chunk.data_page_offset());
        if start < 0 || chunk.compressed_size() < 0 {
            return Err(broken(damaged("a column has a negative place or size")));
        }
        let as_plain = chunk
            .clone()
            .into_builder()
            .set_compression_codec(CompressionCodec::UNCOMPRESSED);
        let packed = as_plain
            .build()
            .and_then(|chunk| SerializedPageReader::new(Arc::clone(file), &chunk, rows, None));
        Ok(Self {
            packed: packed.map_err(broken)?,
            unpack,
            bytes_left: chunk.uncompressed_size() as usize,
            rows,
        })
    }

    /// Unpacks all of `buffer` but its first bytes, which are `plain`.
    fn unpack(&mut self, buffer: &mut Bytes, plain: usize) -> Result<()> {
        let Some((levels, packed)) = buffer.split_at_checked(plain) else {
            return Err(damaged("a page is shorter than its levels"));
        };
        if let Some(unpack) = self.unpack.filter(|_| !packed.is_empty()) {
            let mut whole = unpack(packed, self.bytes_left)?;
            self.bytes_left = self
                .bytes_left
                .checked_sub(whole.len())
                .ok_or_else(too_large)?;
            whole.splice(..0, levels.iter().copied());
            *buffer = whole.into();
        }
        Ok(())
    }
}

fn damaged(why: impl ToString) -> ParquetError {
    ParquetError::General(why.to_string())
}

fn too_large() -> ParquetError {
    damaged("a page unpacks to more than its column has")
}

/// One byte more than `most` shows that there are too many.
fn up_to(unpacked: impl Read, most: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    unpacked
        .take(most as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(damaged)?;
    Ok(bytes)
}

fn snappy(packed: &[u8], most: usize) -> Result<Vec<u8>> {
    if snap::raw::decompress_len(packed).map_err(damaged)? > most {
        return Err(too_large());
    }
    snap::raw::Decoder::new()
        .decompress_vec(packed)
        .map_err(damaged)
}

fn zstd(packed: &[u8], most: usize) -> Result<Vec<u8>> {
    up_to(
        ruzstd::decoding::StreamingDecoder::new(packed).map_err(damaged)?,
        most,
    )
}

fn lz4(packed: &[u8], most: usize) -> Result<Vec<u8>> {
    let room = most.min(packed.len().saturating_mul(BEST_LZ4_RATIO));
    lz4_flex::block::decompress(packed, room).map_err(damaged)
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let Some(mut page) = self.packed.get_next_page()? else {
            return Ok(None);
        };
        let most_values = match &mut page {
            Page::DictionaryPage { buf, .. } => {
                self.unpack(buf, 0)?;
                buf.len().max(1) * 8
            }
            Page::DataPage { buf, .. } => {
                self.unpack(buf, 0)?;
                self.rows
            }
            Page::DataPageV2 {
                buf,
                def_levels_byte_len,
                rep_levels_byte_len,
                is_compressed,
                ..
            } => {
                if *is_compressed {
                    self.unpack(
                        buf,
                        *def_levels_byte_len as usize + *rep_levels_byte_len as usize,
                    )?;
                }
                self.rows
            }
        };
        if page.num_values() as usize > most_values {
            return Err(damaged("a page claims more values than it can have"));
        }
        Ok(Some(page))
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.packed.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.packed.skip_next_page()
    }
}

impl Iterator for Pages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
