//! The journal: a line of JSON that describes a search, then one for each trial, each synced as it
//! is added.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use nnscript_core::{Error, ErrorKind, Result};
use nnscript_io::formats::{open_locked, sync_parent};
use serde_json::{Value as Json, json};

use super::design::{Design, Sampler};
use super::space::Range;
use super::trial::Trial;

const VERSION: u64 = 1;
const FORMAT: &str = "nnscript search";
const LONGEST_LINE: u64 = 16_000_000;

pub(super) struct Journal {
    path: PathBuf,
    file: File,
}

/// What a journal says.
#[derive(Default)]
pub(crate) struct Contents {
    /// There is none in an empty journal, or after a search was given up.
    pub design: Option<Design>,
    pub trials: BTreeMap<u32, Trial>,
    /// The bytes before any torn last line, and whether they lack only a last newline.
    length: u64,
    is_unterminated: bool,
}

fn fault(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::File,
        format!("cannot use the journal {}: {why}", path.display()),
    )
}

impl Journal {
    /// Opens or begins the journal of this search, keeps other searches out, and gives the trials
    /// that it has.
    pub fn open(path: &Path, design: &Design) -> Result<(Self, BTreeMap<u32, Trial>)> {
        let failed = |error| fault(path, error);
        let file = open_locked(path).map_err(failed)?;
        let file = file.ok_or_else(|| fault(path, "another search is writing it"))?;
        let Contents {
            design: found,
            trials,
            length,
            is_unterminated,
        } = Contents::parse(path, &file)?;
        if let Some(difference) = found.as_ref().and_then(|found| found.difference(design)) {
            let help = if difference.starts_with("the seed") {
                "give search the journal's seed as its option seed, or name another journal"
            } else {
                "change it back, or name another journal"
            };
            return Err(
                fault(path, format!("it is of another search: {difference}")).with_help(help),
            );
        }
        let mut journal = Self {
            path: path.to_owned(),
            file,
        };
        journal
            .file
            .set_len(length)
            .and_then(|()| journal.file.seek(SeekFrom::End(0)))
            .map_err(failed)?;
        if is_unterminated {
            journal.file.write_all(b"\n").map_err(failed)?;
        }
        if found.is_none() {
            journal.append(&header(design))?;
            sync_parent(path);
        }
        Ok((journal, trials))
    }

    pub fn add(&mut self, trial: &Trial, design: &Design) -> Result<()> {
        self.append(&trial.to_json(&design.space))
    }

    /// Voids all that is above, so that the script can be put right and run again.
    pub fn give_up(&mut self) -> Result<()> {
        self.append(&json!({ "given_up": true }))
    }

    fn append(&mut self, entry: &Json) -> Result<()> {
        let line = format!("{entry}\n");
        if line.len() as u64 > LONGEST_LINE {
            return Err(fault(
                &self.path,
                format!("a line would have more than {LONGEST_LINE} bytes"),
            ));
        }
        let written = self
            .file
            .write_all(line.as_bytes())
            .and_then(|()| self.file.sync_data());
        written.map_err(|error| fault(&self.path, error))
    }
}

fn header(
    Design {
        space,
        sampler,
        seed,
    }: &Design,
) -> Json {
    let space = Json::Object(
        space
            .iter()
            .map(|(name, range)| (name.clone(), range.to_json()))
            .collect(),
    );
    json!({
        "format": FORMAT,
        "version": VERSION,
        "sampler": sampler.name(),
        "seed": seed,
        "space": space,
    })
}

fn design_from(header: &Json) -> Result<Design, String> {
    match header["version"].as_u64() {
        Some(VERSION) => {}
        _ => {
            return Err(format!(
                "it has version {}, and this nnscript reads {VERSION}",
                header["version"]
            ));
        }
    }
    let design = || {
        let range = |(name, range): (&String, _)| Some((name.clone(), Range::from_json(range)?));
        Some(Design {
            space: header["space"]
                .as_object()?
                .iter()
                .map(range)
                .collect::<Option<_>>()?,
            sampler: Sampler::ALL
                .into_iter()
                .find(|sampler| header["sampler"] == sampler.name())?,
            seed: header["seed"].as_u64()?.try_into().ok()?,
        })
    };
    design().ok_or_else(|| "its description of the search is damaged".into())
}

impl Contents {
    /// Reads a journal, which a search may be writing.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &File::open(path).map_err(|error| fault(path, error))?)
    }

    fn parse(path: &Path, file: &File) -> Result<Self> {
        let mut contents = Self::default();
        let mut reader = BufReader::new(file);
        let mut line = Vec::new();
        for number in 1u64.. {
            line.clear();
            let length = (&mut reader)
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut line);
            let length = length.map_err(|error| fault(path, error))? as u64;
            let text = line
                .strip_prefix("\u{feff}".as_bytes())
                .unwrap_or(&line)
                .trim_ascii();
            let is_last = !line.ends_with(b"\n") && length < LONGEST_LINE;
            let entry = serde_json::from_slice::<Json>(text).ok();
            // A kill leaves the start of a line, and a power cut may leave zeros.
            let is_torn = is_last
                && entry.is_none()
                && !has_several_entries(text)
                && (contents.design.is_some() || may_begin_header(text));
            if is_torn {
                break;
            }
            if !text.is_empty() {
                contents.take(path, number, &entry.unwrap_or_default())?;
            }
            contents.length += length;
            contents.is_unterminated = is_last;
        }
        Ok(contents)
    }

    fn take(&mut self, path: &Path, line: u64, entry: &Json) -> Result<()> {
        let damaged = |why: &str| {
            fault(path, format!("line {line} {why}"))
                .with_help("remove that line, and its trial will run again")
        };
        match &self.design {
            None if entry["format"] == FORMAT => {
                self.design = Some(design_from(entry).map_err(|why| fault(path, why))?);
            }
            None => {
                return Err(
                    fault(path, format!("line {line} does not describe a search"))
                        .with_help("name a journal, or a file that does not exist yet"),
                );
            }
            Some(_) if entry["given_up"] == true => (self.design, self.trials) = Default::default(),
            Some(_) if !entry.is_object() => return Err(damaged("is damaged")),
            Some(design) => {
                let trial = Trial::from_json(entry, &design.space)
                    .map_err(|field| damaged(&format!("has no valid {field:?}")))?;
                if let Some(earlier) = self.trials.insert(trial.number, trial) {
                    return Err(damaged(&format!("repeats trial {}", earlier.number)));
                }
            }
        }
        Ok(())
    }
}

/// As a line has whose breaks were lost or changed. Dropping it would lose trials.
fn has_several_entries(text: &[u8]) -> bool {
    serde_json::Deserializer::from_slice(text)
        .into_iter::<Json>()
        .nth(1)
        .is_some_and(|entry| entry.is_ok())
}

/// Whether a file with no more than this in it is ours to write over.
fn may_begin_header(text: &[u8]) -> bool {
    let start = format!("{{\"format\":\"{FORMAT}\"");
    text.iter().all(|&byte| byte == 0) || text.iter().zip(start.as_bytes()).all(|(a, b)| a == b)
}
