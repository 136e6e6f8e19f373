//! The script files of one run, and the way back from a Rhai position to a place in one of them.
//!
//! Rhai loses track of the file when a closure is called from another one. So the files share one
//! range of line numbers, each taking the first that are free, and a line number alone identifies
//! its file.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use nnscript_core::Engine;
use rhai::{AST, ParseError, Position, ScriptFuncDef};

use super::variables::Variables;
use crate::error::Place;
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::next_calls::{self, NextCalls};
use crate::rhai_workarounds::source_rewriting::{self, Insertion, Tokens};

/// Rhai keeps a line number in 16 bits.
const MAX_LINES: usize = u16::MAX as usize;

/// One script file.
pub(crate) struct Source {
    /// As messages show it.
    pub name: String,
    /// The folder that its imports are relative to.
    pub folder: PathBuf,
    id: OnceCell<u32>,
    text: String,
    lines_before: usize,
    lines: usize,
    insertions: OnceCell<Vec<Insertion>>,
    parsed: OnceCell<Parsed>,
}

/// What is known of a file once it has been parsed.
struct Parsed {
    /// Its functions and closures.
    functions: Vec<Weak<ScriptFuncDef>>,
    next_calls: NextCalls,
    variables: Variables,
}

#[derive(Default)]
pub(crate) struct Sources {
    /// In the order of their lines.
    files: Vec<Rc<Source>>,
    /// The variables of a session's earlier pieces, whose text may be gone.
    variables: Vec<String>,
}

impl Sources {
    pub fn add(&mut self, name: String, folder: PathBuf, text: &str) -> Result<Rc<Source>> {
        let text = text
            .strip_prefix('\u{feff}')
            .unwrap_or(text)
            .replace("\r\n", "\n");
        let text = if text.starts_with("#!") {
            text.replacen("#!", "//", 1)
        } else {
            text
        };
        let lines = text.split('\n').count();
        let (index, lines_before) = self.first_gap(lines);
        if lines_before + lines > MAX_LINES {
            return Err(Fault::file(format!(
                "{name} brings the script and its imports to {} lines, and the limit is \
                 {MAX_LINES}",
                lines_before + lines
            ))
            .help("keep data in a file, and read it with read_csv or load"));
        }
        let source = Rc::new(Source {
            name,
            folder,
            id: OnceCell::new(),
            text,
            lines_before,
            lines,
            insertions: OnceCell::new(),
            parsed: OnceCell::new(),
        });
        self.files.insert(index, Rc::clone(&source));
        Ok(source)
    }

    /// The first place with room for so many lines: its index among the files, and the lines before
    /// it.
    fn first_gap(&self, lines: usize) -> (usize, usize) {
        let mut end = 0;
        for (index, file) in self.files.iter().enumerate() {
            if file.lines_before - end >= lines {
                return (index, end);
            }
            end = file.lines_before + file.lines;
        }
        (self.files.len(), end)
    }

    /// Frees the text and the line numbers of each piece of a session that can never run again.
    /// `variables` are those that the session has now.
    pub fn forget_finished(&mut self, variables: Vec<String>) {
        self.files
            .retain(|file| Rc::strong_count(file) > 1 || file.functions().next().is_some());
        self.variables = variables;
    }

    /// The file that `position` is in, and the line within that file.
    pub fn locate(&self, position: Position) -> Option<(&Rc<Source>, usize)> {
        let line = position.line()?;
        let source =
            self.files[..self.files.partition_point(|file| file.lines_before < line)].last()?;
        Some((source, line - source.lines_before))
    }

    /// The functions that the files define.
    pub fn functions(&self) -> impl Iterator<Item = Rc<ScriptFuncDef>> {
        self.files.iter().flat_map(|file| file.functions())
    }

    /// The function that is called on the value of the getter at `position`, if its chain goes on.
    pub fn next_call(&self, position: Position) -> Option<&str> {
        let (source, _) = self.locate(position)?;
        Some(source.parsed.get()?.next_calls.get(&position)?.as_str())
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.files.iter().any(|file| file.text.contains(text))
    }

    fn variables(&self) -> impl Iterator<Item = &Variables> {
        self.files
            .iter()
            .filter_map(|file| Some(&file.parsed.get()?.variables))
    }

    pub fn has_variable(&self, name: &str) -> bool {
        self.variables.iter().any(|known| known == name)
            || self.variables().any(|it| it.declared.contains(name))
            || self
                .functions()
                .any(|function| function.params.iter().any(|known| known == name))
    }

    /// Whether a variable of this name can only be changed by a `for`.
    pub fn is_loop_variable(&self, name: &str) -> bool {
        self.variables().any(|it| it.of_loops.contains(name))
            && !self.variables().any(|it| it.assigned.contains(name))
    }

    pub fn place(&self, position: Position) -> Option<Place> {
        let (source, line) = self.locate(position)?;
        let insertions = source.insertions.get().map_or(&[][..], Vec::as_slice);
        let column =
            source_rewriting::original_column(insertions, line, position.position().unwrap_or(1));
        let text = source
            .text
            .split('\n')
            .nth(line - 1)
            .unwrap_or_default()
            .to_owned();
        // Rhai blames a missing property on the dot before it.
        let column = column + usize::from(text.chars().nth(column.saturating_sub(1)) == Some('.'));
        Some(Place {
            file: source.name.clone(),
            line,
            column,
            text,
        })
    }
}

impl Source {
    /// The engine's number for it, in origin tags. The engine keeps the name for good, so it is
    /// told only on demand.
    pub fn id(&self, engine: &Engine) -> u32 {
        *self.id.get_or_init(|| engine.file_id(&self.name))
    }

    /// Its functions and closures that can still be called.
    fn functions(&self) -> impl Iterator<Item = Rc<ScriptFuncDef>> {
        self.parsed
            .get()
            .into_iter()
            .flat_map(|parsed| &parsed.functions)
            .filter_map(Weak::upgrade)
    }

    /// Parses the file. `tokens` must be what `rhai` records its tokens in.
    pub fn compile(
        &self,
        rhai: &rhai::Engine,
        tokens: &Tokens,
        earlier: &AST,
    ) -> Result<AST, ParseError> {
        let padding = "\n".repeat(self.lines_before);
        let (ast, tokens) = tokens.record(|| rhai.compile(format!("{padding}{}", self.text)));
        let mut ast = ast?;
        let insertions = self.insertions.get_or_init(|| {
            source_rewriting::plan(
                &earlier.merge(&ast.clone_functions_only()),
                &tokens,
                self.lines_before,
            )
        });
        if !insertions.is_empty() {
            ast =
                rhai.compile(padding + source_rewriting::apply(insertions, &self.text).as_str())?;
        }
        self.parsed.get_or_init(|| Parsed {
            functions: ast.iter_fn_def().map(Rc::downgrade).collect(),
            next_calls: next_calls::next_calls(&ast),
            variables: Variables::of(&tokens),
        });
        Ok(ast)
    }
}
