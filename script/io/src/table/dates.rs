//! Dates and times in their usual spellings, as days. An order of day and month is never guessed.

use chrono::format::{Item, Parsed, StrftimeItems};
use chrono::{Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime};
use nnscript_core::{Error, Result};

use super::{Cells, Column, Numbers, Table, Text};
use crate::errors;
use crate::names;

const SECONDS_A_DAY: f64 = 86_400.0;

/// Spellings that can mean only one day. `%B` also takes a month's first three letters.
const CERTAIN: [&str; 13] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %B %Y",
    "%d. %B %Y",
    "%d-%B-%Y",
    "%d/%B/%Y",
    "%d-%B-%y",
    "%B %d, %Y",
    "%B %d %Y",
    "%A, %d %B %Y",
    "%A, %B %d, %Y",
];
/// With the day, the month or a year of two digits first.
const BY_ORDER: [&[&str]; 3] = [
    &["%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y", "%d-%m-%y", "%d.%m.%y"],
    &["%m/%d/%Y", "%m-%d-%Y", "%m.%d.%Y", "%m/%d/%y", "%m-%d-%y"],
    &["%y/%m/%d", "%y-%m-%d"],
];
const TIMES: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];

/// How to read a column of dates.
pub struct Options {
    /// As for `strftime`.
    pub format: Option<String>,
    /// Whether the day comes before the month. By default the column's own values decide.
    pub day_first: Option<bool>,
    /// The moment that becomes 0.
    pub origin: String,
}

/// Whether `text` is a date in one of the known formats.
pub(crate) fn is_date(text: &str) -> bool {
    text.len() < 64
        && text.contains(|c: char| c.is_ascii_digit())
        && readings(text).iter().any(Option::is_some)
}

/// The column as days since the origin.
pub fn parse(table: &Table, column: &Column, options: &Options) -> Result<Numbers> {
    let origin = certain(&options.origin).ok_or_else(|| {
        errors::argument(format!(
            "origin must be a date such as \"2024-01-31\", not {}",
            names::quoted(&options.origin)
        ))
    })?;
    let cells = column.cells()?;
    let text = match &*cells {
        Cells::Text(text) => text,
        // Such as 20240131.
        Cells::Numbers(_) => &(0..cells.len())
            .map(|row| cells.text(row).unwrap_or_default())
            .collect(),
    };
    let complaint = |row, word, what: &str| {
        errors::file(format!(
            "{}: {} {what}",
            table.place(row, column),
            names::quoted(word)
        ))
    };
    let mut days = vec![f64::NAN; text.words.len()];
    let mut keep = |id: usize, moment: NaiveDateTime| {
        days[id] = (moment - origin).as_seconds_f64() / SECONDS_A_DAY
    };
    match &options.format {
        Some(format) if StrftimeItems::new(format).any(|item| item == Item::Error) => {
            return Err(errors::argument(format!("{format:?} is not a date format"))
                .with_help("write one as for strftime, such as \"%d/%m/%Y %H:%M\""));
        }
        Some(format) => {
            for (id, row, word) in text.used() {
                keep(
                    id,
                    formatted(word, format).ok_or_else(|| {
                        complaint(
                            row,
                            word,
                            &format!("is not a date in the format {format:?}"),
                        )
                    })?,
                );
            }
        }
        None => unformatted(text, options.day_first, complaint, keep)?,
    }
    Ok(Numbers::Exact(
        text.ids.iter().map(|&id| days[id as usize]).collect(),
    ))
}

/// Finds the one order in which every word is a date.
fn unformatted<'a>(
    text: &'a Text,
    day_first: Option<bool>,
    complaint: impl Fn(usize, &'a str, &str) -> Error,
    mut keep: impl FnMut(usize, NaiveDateTime),
) -> Result<()> {
    let mut orders = day_first.map_or(vec![0, 1, 2], |day_first| vec![usize::from(!day_first)]);
    let words: Vec<_> = text
        .used()
        .map(|(id, row, word)| (id, row, word, readings(word)))
        .collect();
    for &(_, row, word, readings) in &words {
        orders.retain(|&order| readings[order].is_some());
        if !orders.is_empty() {
            continue;
        }
        return Err(match readings.iter().any(Option::is_some) {
            true if day_first.is_some() => {
                complaint(row, word, "is not a date in the order that day_first gives")
            }
            true => complaint(
                row,
                word,
                "has its day and month in another order than the rows above",
            )
            .with_help("correct the cell"),
            false if word.parse::<f64>().is_ok() => complaint(row, word, "is a number, not a date")
                .with_help(
                    "a spreadsheet's serial number less 25569 is days since 1970; pass #{ format: \
                 \"%s\" } for Unix seconds",
                ),
            false => complaint(row, word, "is not a date").with_help(
                "correct the cell, or pass a format such as #{ format: \"%d/%m/%Y %H:%M\" }",
            ),
        });
    }
    for (id, row, word, readings) in words {
        let mut moments = orders.iter().filter_map(|&order| readings[order]);
        let Some(moment) = moments.next() else {
            continue;
        };
        if let Some(other) = moments.find(|other| *other != moment) {
            return Err(complaint(
                row,
                word,
                &format!(
                    "could be {} or {}, and no other row tells",
                    moment.date(),
                    other.date()
                ),
            )
            .with_help(
                "pass #{ day_first: true } or #{ day_first: false }, or a format such as #{ \
                     format: \"%y/%m/%d\" }",
            ));
        }
        keep(id, moment);
    }
    Ok(())
}

/// The moment that `text` is in each of [`BY_ORDER`].
fn readings(text: &str) -> [Option<NaiveDateTime>; 3] {
    match certain(text) {
        Some(moment) => [Some(moment); 3],
        None => BY_ORDER.map(|formats| formats.iter().find_map(|format| moment(text, format))),
    }
}

fn certain(text: &str) -> Option<NaiveDateTime> {
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    (CERTAIN.iter().find_map(|format| moment(text, format)))
        .or_else(|| moment(text, "%Y%m%d").filter(|_| digits == 8))
        // A month stands for its first day.
        .or_else(|| moment(&format!("{text}-01"), "%Y-%m-%d").filter(|_| text.len() == 7))
        .or_else(|| moment(&format!("1 {text}"), "%d %B %Y"))
}

/// A date in `format`, then perhaps a time, then perhaps an offset from UTC.
fn moment(text: &str, format: &str) -> Option<NaiveDateTime> {
    let (date, rest) = NaiveDate::parse_and_remainder(text, format)
        .ok()
        .filter(|(date, _)| (1000..3000).contains(&date.year()))?;
    if rest.is_empty() {
        return Some(date.into());
    }
    let rest = rest.strip_prefix(['T', ' ', ','])?.trim_start();
    TIMES.iter().find_map(|format| {
        let (time, zone) = NaiveTime::parse_and_remainder(rest, format).ok()?;
        let offset = match zone.trim_start() {
            "" | "Z" | "UTC" | "GMT" => FixedOffset::east_opt(0)?,
            hours if hours.len() == 3 => format!("{hours}:00").parse().ok()?,
            offset if offset.len() <= 6 => offset.parse().ok()?,
            _ => return None,
        };
        date.and_time(time).checked_sub_offset(offset)
    })
}

fn formatted(text: &str, format: &str) -> Option<NaiveDateTime> {
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, text, StrftimeItems::new(format)).ok()?;
    // What the format leaves out is the start of its period. Setting a field that it has does
    // nothing.
    if parsed.timestamp().is_none() {
        if parsed.to_naive_date().is_err() {
            let _ = (parsed.set_month(1), parsed.set_day(1));
        }
        if parsed.hour_mod_12().is_none() {
            parsed.set_hour(0).ok()?;
        }
        let _ = parsed.set_minute(0);
    }
    let offset = parsed.offset().unwrap_or(0);
    parsed
        .to_naive_datetime_with_offset(offset)
        .ok()?
        .checked_sub_offset(FixedOffset::east_opt(offset)?)
}
