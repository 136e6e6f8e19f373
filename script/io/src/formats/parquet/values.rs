//! A column's values as a table's cells. Dates and times become text, as they are in a CSV file.

use chrono::DateTime;
use nnscript_core::Result;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::schema::types::ColumnDescriptor;

use super::{LEAVE_OUT, broken};
use crate::formats::input::cut_short;
use crate::formats::malformed;
use crate::table::{Cells, Numbers, TextBuilder};

const ROWS_AT_A_TIME: usize = 8192;
const NANOSECONDS_A_SECOND: i128 = 1_000_000_000;
const NANOSECONDS_A_DAY: i128 = 86_400 * NANOSECONDS_A_SECOND;

/// What the stored values stand for.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    Float,
    Float16,
    Signed,
    Unsigned,
    /// An integer, with this many of its digits after the point.
    Decimal(i32),
    Date,
    /// Since 1970, in units of so many nanoseconds.
    Timestamp(i128),
    /// The same since midnight.
    Time(i128),
    Text,
    Uuid,
}

impl Meaning {
    fn of(column: &ColumnDescriptor) -> Option<Self> {
        use ConvertedType::*;
        let nanoseconds = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => 1_000_000,
            TimeUnit::MICROS => 1000,
            TimeUnit::NANOS => 1,
        };
        // Older files have only the converted type.
        Some(
            match (
                column.logical_type_ref(),
                column.converted_type(),
                column.physical_type(),
            ) {
                (Some(LogicalType::Timestamp(it)), ..) => Self::Timestamp(nanoseconds(&it.unit)),
                (Some(LogicalType::Time(it)), ..) => Self::Time(nanoseconds(&it.unit)),
                (Some(LogicalType::Float16), ..) => Self::Float16,
                (Some(LogicalType::Uuid), ..) => Self::Uuid,
                (_, TIMESTAMP_MILLIS, _) => Self::Timestamp(1_000_000),
                (_, TIMESTAMP_MICROS, _) => Self::Timestamp(1000),
                (_, TIME_MILLIS, _) => Self::Time(1_000_000),
                (_, TIME_MICROS, _) => Self::Time(1000),
                (_, DATE, _) => Self::Date,
                (_, DECIMAL, _) => Self::Decimal(column.type_scale()),
                (_, UINT_8 | UINT_16 | UINT_32 | UINT_64, _) => Self::Unsigned,
                (.., Type::BOOLEAN | Type::FLOAT | Type::DOUBLE) => Self::Float,
                (.., Type::INT32 | Type::INT64) => Self::Signed,
                (.., Type::INT96) => Self::Timestamp(1),
                (.., Type::BYTE_ARRAY) => Self::Text,
                (.., Type::FIXED_LEN_BYTE_ARRAY) => return None,
            },
        )
    }
}

/// A value as it is stored.
enum Stored<'a> {
    Float(f64),
    Integer(i128),
    Bytes(&'a [u8]),
}

enum Store {
    Floats(Vec<f64>),
    Integers(Vec<Option<i128>>),
    Text(TextBuilder),
}

pub(super) struct Gatherer {
    meaning: Meaning,
    store: Store,
    /// Whether a row may have no value.
    is_optional: bool,
}

impl Gatherer {
    pub fn new(column: &ColumnDescriptor) -> Result<Self> {
        let meaning = Meaning::of(column).ok_or_else(|| {
            malformed("it has raw bytes, which a table cannot hold").with_help(LEAVE_OUT)
        })?;
        let store = match meaning {
            Meaning::Signed | Meaning::Unsigned | Meaning::Decimal(0) => {
                Store::Integers(Vec::new())
            }
            Meaning::Float | Meaning::Float16 | Meaning::Decimal(_) => Store::Floats(Vec::new()),
            _ => Store::Text(TextBuilder::default()),
        };
        Ok(Self {
            meaning,
            store,
            is_optional: column.max_def_level() > 0,
        })
    }

    pub fn bytes(&self) -> usize {
        match &self.store {
            Store::Floats(values) => size_of_val(&values[..]),
            Store::Integers(values) => size_of_val(&values[..]),
            Store::Text(text) => text.bytes(),
        }
    }

    pub fn finish(self) -> Cells {
        match self.store {
            Store::Floats(values) => Cells::Numbers(Numbers::Exact(values)),
            Store::Integers(values) => Cells::Numbers(Numbers::of_integers(values)),
            Store::Text(text) => Cells::Text(text.finish()),
        }
    }

    /// Adds a row group's `rows`. `look` is called now and then, and can stop it.
    pub fn take(
        &mut self,
        reader: ColumnReader,
        rows: usize,
        look: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        use ColumnReader::*;
        let is_unsigned = self.meaning == Meaning::Unsigned;
        match reader {
            BoolColumnReader(it) => self.drain(it, rows, look, |&flag| Stored::Float(flag.into())),
            FloatColumnReader(it) => self.drain(it, rows, look, |&x| Stored::Float(x.into())),
            DoubleColumnReader(it) => self.drain(it, rows, look, |&x| Stored::Float(x)),
            Int32ColumnReader(it) if is_unsigned => {
                self.drain(it, rows, look, |&x| Stored::Integer((x as u32).into()))
            }
            Int64ColumnReader(it) if is_unsigned => {
                self.drain(it, rows, look, |&x| Stored::Integer((x as u64).into()))
            }
            Int32ColumnReader(it) => self.drain(it, rows, look, |&x| Stored::Integer(x.into())),
            Int64ColumnReader(it) => self.drain(it, rows, look, |&x| Stored::Integer(x.into())),
            Int96ColumnReader(it) => self.drain(it, rows, look, |x| {
                let seconds = i128::from(x.to_seconds());
                let rest = x
                    .to_nanos()
                    .wrapping_sub(x.to_seconds().wrapping_mul(1_000_000_000));
                Stored::Integer(seconds * NANOSECONDS_A_SECOND + i128::from(rest))
            }),
            ByteArrayColumnReader(it) => self.drain(it, rows, look, |x| Stored::Bytes(x.data())),
            FixedLenByteArrayColumnReader(it) => {
                self.drain(it, rows, look, |x| Stored::Bytes(x.data()))
            }
        }
    }

    fn drain<T: DataType>(
        &mut self,
        mut reader: ColumnReaderImpl<T>,
        mut rows: usize,
        look: &dyn Fn() -> Result<()>,
        stored: fn(&T::T) -> Stored,
    ) -> Result<()> {
        let mut levels = Vec::new();
        let mut values = Vec::new();
        while rows > 0 {
            look()?;
            levels.clear();
            values.clear();
            let (count, ..) = reader
                .read_records(
                    rows.min(ROWS_AT_A_TIME),
                    Some(&mut levels),
                    None,
                    &mut values,
                )
                .map_err(broken)?;
            if count == 0 {
                return Err(cut_short(
                    "it has fewer values than the file has rows".to_owned(),
                ));
            }
            rows -= count;
            let mut values = values.iter().map(stored);
            for row in 0..count {
                let is_present = !self.is_optional || levels.get(row) == Some(&1);
                self.push(if is_present { values.next() } else { None })?;
            }
        }
        Ok(())
    }

    fn push(&mut self, value: Option<Stored>) -> Result<()> {
        let unfit = || {
            malformed("it has a value that is not text or a number, or is out of range")
                .with_help(LEAVE_OUT)
        };
        let value = match (self.meaning, value) {
            (Meaning::Decimal(_), Some(Stored::Bytes(bytes))) => {
                Some(Stored::Integer(big_endian(bytes).ok_or_else(unfit)?))
            }
            (_, value) => value,
        };
        match (&mut self.store, self.meaning, value) {
            (Store::Floats(all), _, None) => all.push(f64::NAN),
            (Store::Integers(all), _, None) => all.push(None),
            (Store::Text(all), _, None) => all.push(""),
            (Store::Floats(all), _, Some(Stored::Float(x))) => all.push(x),
            (Store::Floats(all), Meaning::Decimal(scale), Some(Stored::Integer(x))) => {
                all.push(x as f64 / 10f64.powi(scale));
            }
            (Store::Floats(all), _, Some(Stored::Bytes(&[low, high]))) => {
                all.push(half::f16::from_le_bytes([low, high]).into());
            }
            (Store::Integers(all), _, Some(Stored::Integer(x))) => all.push(Some(x)),
            (Store::Text(all), Meaning::Uuid, Some(Stored::Bytes(bytes))) => all.push(&uuid(bytes)),
            (Store::Text(all), _, Some(Stored::Bytes(bytes))) => {
                all.push(str::from_utf8(bytes).map_err(|_| unfit())?)
            }
            (Store::Text(all), meaning, Some(Stored::Integer(x))) => {
                all.push(&moment(meaning, x).ok_or_else(unfit)?)
            }
            _ => return Err(unfit()),
        }
        Ok(())
    }
}

/// A signed integer of any length, if it fits.
fn big_endian(bytes: &[u8]) -> Option<i128> {
    let (&first, rest) = bytes.split_first()?;
    let append = |value: i128, &byte: &u8| value.checked_mul(256)?.checked_add(byte.into());
    rest.iter().try_fold((first as i8).into(), append)
}

fn uuid(bytes: &[u8]) -> String {
    let digits = |(index, byte): (usize, &u8)| {
        let dash = if [4, 6, 8, 10].contains(&index) {
            "-"
        } else {
            ""
        };
        format!("{dash}{byte:02x}")
    };
    bytes.iter().enumerate().map(digits).collect()
}

/// As ISO 8601 has it. A time with a zone is in UTC.
fn moment(meaning: Meaning, count: i128) -> Option<String> {
    let nanoseconds = match meaning {
        Meaning::Timestamp(unit) | Meaning::Time(unit) => count * unit,
        _ => count * NANOSECONDS_A_DAY,
    };
    let seconds = nanoseconds
        .div_euclid(NANOSECONDS_A_SECOND)
        .try_into()
        .ok()?;
    let fraction = nanoseconds.rem_euclid(NANOSECONDS_A_SECOND) as u32;
    let moment = DateTime::from_timestamp(seconds, fraction)?.naive_utc();
    Some(match meaning {
        Meaning::Date => moment.date().to_string(),
        Meaning::Time(_) => moment.time().to_string(),
        _ => moment.to_string(),
    })
}
