//! Text: reading it, regular expressions, and padding sequences of ids.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nnscript_core::{Engine, Tensor};
use nnscript_io::formats::{check_room, in_file, read_text};
use regex::{Captures, Regex};
use rhai::{Array, Dynamic, ImmutableString};

use super::files::room;
use super::images::choice;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Fault, Result};

const MAX_TEXT_BYTES: u64 = 2_000_000_000;
/// About what a string in an array takes beside its text.
const BYTES_A_STRING: usize = 64;
const PATTERNS_KEPT: usize = 16;

pub(crate) fn functions() -> Vec<Function> {
    let patterns = Rc::new(Patterns::default());
    let matching = |usage, doc, body: fn(&Call, &Regex, &str) -> Result<Dynamic>| {
        let patterns = Rc::clone(&patterns);
        function(usage, doc, move |call| for_each_text(call, &patterns, body))
    };
    vec![
        function(
            "read_text(path)",
            "A whole file as a string. It is UTF-8, or UTF-16 with a byte order mark, and may be gzipped.",
            |call| Ok(read(&call.get::<PathBuf>("path")?, call.engine())?),
        ),
        function(
            "read_lines(path)",
            "The same as an array of lines, without their endings.",
            read_lines,
        ),
        matching(
            "regex_replace(text, pattern, rewrite)",
            "With each match replaced. In `rewrite`, `\\1` to `\\9` are its groups. Here and \
             below, `text` may be an array.",
            replace,
        ),
        matching(
            "regex_full_match(text, pattern)",
            "Whether the whole text matches.",
            |_, regex, text| Ok(regex.is_match(text).into()),
        ),
        matching(
            "regex_find_all(text, pattern)",
            "An array of the matches.",
            |_, regex, text| {
                strings(
                    regex.find_iter(text).count(),
                    regex.find_iter(text).map(|found| found.as_str()),
                )
            },
        ),
        matching(
            "regex_split(text, pattern)",
            "An array of what lies between them.",
            |_, regex, text| strings(regex.split(text).count(), regex.split(text)),
        ),
        function(
            "regex_escape(text)",
            "A pattern that matches just this text.",
            |call| Ok(regex::escape(&call.get::<String>("text")?)),
        ),
        function(
            "pad_sequences(sequences, maxlen = (), dtype = \"int32\", padding = \"pre\", \
             truncating = \"pre\", value = 0)",
            "Arrays or tensors of differing lengths as one tensor, padded and cut at the start \
             (`\"pre\"`) or the end (`\"post\"`).",
            pad_sequences,
        ),
    ]
}

/// A text file, with its line endings as `\n`.
pub(crate) fn read(path: &Path, engine: &Engine) -> nnscript_core::Result<String> {
    let limit = room(engine).map_or(MAX_TEXT_BYTES, |room| MAX_TEXT_BYTES.min(room as u64));
    let text = read_text(path, limit)?;
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

fn read_lines(call: &Call) -> Result<Dynamic> {
    let path: PathBuf = call.get("path")?;
    let text = read(&path, call.engine())?;
    let bytes = text.lines().count().saturating_mul(BYTES_A_STRING) + text.len();
    check_room(bytes, room(call.engine()), "lines").map_err(in_file(&path))?;
    Ok(text.lines().map(Into::<Dynamic>::into).collect())
}

/// Rhai cannot report running out of memory, so the room for `count` strings is checked first.
fn strings<'a>(count: usize, texts: impl Iterator<Item = &'a str>) -> Result<Dynamic> {
    check_room(count.saturating_mul(BYTES_A_STRING), None, "strings")?;
    Ok(texts.map(Into::<Dynamic>::into).collect())
}

/// The patterns that were used last, since compiling one takes far longer than matching a sentence.
#[derive(Default)]
struct Patterns(RefCell<Vec<Rc<Regex>>>);

impl Patterns {
    fn compile(&self, pattern: &str) -> std::result::Result<Rc<Regex>, regex::Error> {
        let mut kept = self.0.borrow_mut();
        if let Some(regex) = kept.iter().find(|regex| regex.as_str() == pattern) {
            return Ok(regex.clone());
        }
        let regex = Rc::new(Regex::new(pattern)?);
        kept.truncate(PATTERNS_KEPT - 1);
        kept.insert(0, regex.clone());
        Ok(regex)
    }
}

fn for_each_text(
    call: &Call,
    patterns: &Patterns,
    body: fn(&Call, &Regex, &str) -> Result<Dynamic>,
) -> Result<Dynamic> {
    let pattern: ImmutableString = call.get("pattern")?;
    let invalid =
        |error| Fault::argument(format!("{}'s pattern is not valid: {error}", call.name()));
    let mut regex = patterns.compile(&pattern).map_err(invalid)?;
    if call.name() == "regex_full_match" {
        regex = patterns
            .compile(&format!(r"\A(?:{pattern})\z"))
            .map_err(invalid)?;
    }
    let of_one = |text: &Dynamic| {
        call.site.run.tick()?;
        match call.site.convert::<Option<ImmutableString>>(text, "text")? {
            Some(text) => body(call, &regex, &text),
            // A table's missing value stays missing.
            None => Ok(Dynamic::UNIT),
        }
    };
    let text: Dynamic = call.get("text")?;
    match text.as_array_ref() {
        Ok(texts) => Ok(texts.iter().map(of_one).collect::<Result<Array>>()?.into()),
        Err(_) => of_one(&text),
    }
}

fn replace(call: &Call, regex: &Regex, text: &str) -> Result<Dynamic> {
    let rewrite: ImmutableString = call.get("rewrite")?;
    // Each part is some text, and then perhaps a group.
    let mut parts = vec![(String::new(), None)];
    let mut letters = rewrite.chars();
    while let Some(letter) = letters.next() {
        let (literal, group) = parts.last_mut().expect("there is always a last");
        match (letter, if letter == '\\' { letters.next() } else { None }) {
            (_, Some(digit @ '0'..='9'))
                if (digit as usize - '0' as usize) < regex.captures_len() =>
            {
                *group = Some(digit as usize - '0' as usize);
                parts.push((String::new(), None));
            }
            (_, Some('\\')) | (_, None) => literal.push(letter),
            (_, Some(other)) => {
                return Err(call.misuse(format!(
                    "rewrite has \\{other}, but the pattern has {} group(s); a backslash itself is written twice",
                    regex.captures_len() - 1
                )));
            }
        }
    }
    let literals = regex.find_iter(text).count().saturating_mul(rewrite.len());
    check_room(
        literals.saturating_add(text.len().saturating_mul(parts.len())),
        None,
        "text",
    )?;
    let expand = |found: &Captures| {
        let group = |index: Option<usize>| found.get(index?).map(|group| group.as_str());
        String::from_iter(
            parts
                .iter()
                .flat_map(|(literal, index)| [literal, group(*index).unwrap_or_default()]),
        )
    };
    Ok(regex.replace_all(text, expand).into_owned().into())
}

fn pad_sequences(call: &Call) -> Result<Tensor> {
    let ends = [("pre", true), ("post", false)];
    let pads_start = choice(call, "padding", &ends)?;
    let cuts_start = choice(call, "truncating", &ends)?;
    let filler: f64 = call.get("value")?;

    // The shape of a step, which an empty sequence does not show.
    let mut step: Option<Vec<usize>> = None;
    let mut sequences = Vec::new();
    for (index, sequence) in call.get::<Vec<Dynamic>>("sequences")?.iter().enumerate() {
        let tensor: Tensor = call.site.convert(sequence, "each of sequences")?;
        let shape = tensor.shape();
        if shape.is_empty()
            || (shape[0] > 0 && *step.get_or_insert_with(|| shape[1..].into()) != shape[1..])
        {
            return Err(Fault::shape(format!(
                "sequence {index} has the shape {shape}, which is not that of steps like the others'"
            )));
        }
        sequences.push(tensor.to_f64_vec()?);
    }
    let step = step.unwrap_or_default();
    let step_size: usize = step.iter().product();
    let longest = sequences.iter().map(Vec::len).max().unwrap_or(0) / step_size.max(1);
    let length = call.get::<Option<usize>>("maxlen")?.unwrap_or(longest);

    let row = length.saturating_mul(step_size);
    let value = |position: usize| {
        let sequence = &sequences[position / row];
        let kept = sequence.len().min(row);
        let first_kept = if cuts_start { sequence.len() - kept } else { 0 };
        let place = (position % row).wrapping_sub(if pads_start { row - kept } else { 0 });
        if place < kept {
            sequence[first_kept + place]
        } else {
            filler
        }
    };
    Ok(call.engine().tensor_from_fn(
        [&[sequences.len(), length], &step[..]].concat(),
        call.get("dtype")?,
        value,
    )?)
}
