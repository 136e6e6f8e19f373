//! The script files of one run, and the way back from a Rhai position to a place in one of them.
//!
//! Rhai loses track of the file when a closure is called from another one. So the files share one range of
//! line numbers, each starting where the last ended, and a line number alone identifies its file.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::Rc;

use rhai::{AST, ParseError, Position};

use super::unlock::{self, Insertion, Tokens};
use crate::error::Place;
use crate::fault::{Fault, Result};

/// Rhai keeps a line number in 16 bits.
const MAX_LINES: usize = u16::MAX as usize;

/// One script file.
pub(crate) struct Source {
    /// As messages show it.
    pub name: String,
    /// The folder that its imports are relative to.
    pub folder: PathBuf,
    /// The engine's number for it, in origin tags.
    pub id: u32,
    text: String,
    lines_before: usize,
    lines: usize,
    parsed: OnceCell<Parsed>,
}

/// What messages need to know from parsing a file.
struct Parsed {
    insertions: Vec<Insertion>,
    functions: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Sources {
    files: Vec<Rc<Source>>,
}

impl Sources {
    pub fn add(&mut self, name: String, folder: PathBuf, id: u32, text: &str) -> Result<Rc<Source>> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n");
        let text = if text.starts_with("#!") { text.replacen("#!", "//", 1) } else { text };
        let lines_before = self.files.last().map_or(0, |last| last.lines_before + last.lines);
        let lines = text.split('\n').count();
        if lines_before + lines > MAX_LINES {
            return Err(Fault::file(format!(
                "{name} brings the script and its imports to {} lines, and the limit is {MAX_LINES}",
                lines_before + lines
            ))
            .help("keep data in a file, and read it with read_csv or load"));
        }
        let source = Rc::new(Source { name, folder, id, text, lines_before, lines, parsed: OnceCell::new() });
        self.files.push(Rc::clone(&source));
        Ok(source)
    }

    /// The file that `position` is in, and the line within that file.
    pub fn locate(&self, position: Position) -> Option<(&Rc<Source>, usize)> {
        let line = position.line()?;
        let source = self.files.iter().rfind(|source| source.lines_before < line)?;
        Some((source, line - source.lines_before))
    }

    /// The functions that the files define.
    pub fn function_names(&self) -> Vec<String> {
        self.files
            .iter()
            .filter_map(|file| file.parsed.get())
            .flat_map(|parsed| parsed.functions.clone())
            .collect()
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.files.iter().any(|file| file.text.contains(text))
    }

    pub fn place(&self, position: Position) -> Option<Place> {
        let (source, line) = self.locate(position)?;
        let insertions = source.parsed.get().map_or(&[][..], |parsed| &parsed.insertions);
        let column = unlock::original_column(insertions, line, position.position().unwrap_or(1));
        let text = source.text.split('\n').nth(line - 1).unwrap_or_default().to_owned();
        // Rhai blames a missing property on the dot before it.
        let column = column + usize::from(text.chars().nth(column.saturating_sub(1)) == Some('.'));
        Some(Place { file: source.name.clone(), line, column, text })
    }
}

impl Source {
    /// Parses the file. `tokens` must be what `rhai` records its tokens in.
    pub fn compile(&self, rhai: &rhai::Engine, tokens: &Tokens, earlier: &AST) -> Result<AST, ParseError> {
        let padding = "\n".repeat(self.lines_before);
        let (ast, tokens) = tokens.record(|| rhai.compile(format!("{padding}{}", self.text)));
        let ast = ast?;
        let Parsed { insertions, .. } = self.parsed.get_or_init(|| Parsed {
            insertions: unlock::plan(&earlier.merge(&ast.clone_functions_only()), &tokens, self.lines_before),
            functions: ast.iter_functions().map(|function| function.name.to_owned()).collect(),
        });
        if insertions.is_empty() {
            return Ok(ast);
        }
        rhai.compile(padding + unlock::apply(insertions, &self.text).as_str())
    }
}
