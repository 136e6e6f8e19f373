//! The prompt: one session, with history, completion and input over several lines.

use std::collections::BTreeSet;

use nnscript::Runner;
use nnscript::command::manual;
use nnscript::rhai::{self, LexError, ParseErrorType};
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{CompletionType, Config, Context, Editor, Helper};

use crate::terminal::{forget_ctrl_c, say, tell};

const HISTORY_FILE: &str = ".nnscript_history";
const HISTORY_LENGTH: usize = 1000;

/// Reads and runs lines until the input ends. Fails only if the terminal does.
pub fn run(runner: &Runner) -> rustyline::Result<()> {
    let config = Config::builder()
        .max_history_size(HISTORY_LENGTH)?
        .completion_type(CompletionType::List);
    let mut editor =
        Editor::<Words, FileHistory>::with_config(config.auto_add_history(true).build())?;
    editor.set_helper(Some(Words {
        known: manual::names(),
        variables: Vec::new(),
    }));
    // The prompt works as well without its history, so a missing or read-only file is no error.
    let history = std::env::home_dir().map(|home| home.join(HISTORY_FILE));
    let _ = history.as_ref().map(|path| editor.load_history(path));

    tell(format_args!(
        "nnscript {}. ?Dense explains a name, Tab completes one, and Ctrl-D leaves.",
        env!("CARGO_PKG_VERSION")
    ));
    let mut session = runner.session();
    for number in 1.. {
        let input = match editor.readline(&format!("[{number}] ")) {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => break,
            input => input?,
        };
        let _ = history.as_ref().map(|path| editor.append_history(path));
        forget_ctrl_c();
        let answer = match input.trim() {
            "exit" | "exit()" | "quit" | "quit()" => break,
            "?" | "help" => Ok(Some(manual::contents())),
            asked if asked.starts_with('?') => manual::look_up(asked[1..].trim())
                .map(Some)
                .map_err(|why| format!("error: {why}")),
            code => (session.eval(&format!("[{number}]"), &input))
                .map(|value| {
                    (!value.is_unit() && !code.ends_with(';')).then(|| session.show(value))
                })
                .map_err(|error| error.to_string()),
        };
        match answer {
            Ok(text) => text.iter().for_each(|text| say(text)),
            Err(error) => tell(error),
        }
        if let Some(words) = editor.helper_mut() {
            words.variables = session
                .variables()
                .map(|(name, _)| name.to_owned())
                .collect();
        }
    }
    Ok(())
}

struct Words {
    /// Each with whether it follows a dot.
    known: BTreeSet<(String, bool)>,
    variables: Vec<String>,
}

impl Completer for Words {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &Context,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let word = line[..cursor]
            .rsplit(|c: char| !(c.is_alphanumeric() || "_:".contains(c)))
            .next();
        let word = word.unwrap_or_default();
        let start = cursor - word.len();
        let is_member = line[..start].ends_with('.') && !line[..start].ends_with("..");
        // A method is also a function, but offering it there would bury the functions.
        let known = self
            .known
            .iter()
            .filter(|(_, follows_dot)| *follows_dot == is_member || line.starts_with('?'));
        let words = known
            .map(|(name, _)| name)
            .chain(self.variables.iter().filter(|_| !is_member));
        let matching: BTreeSet<&String> = words.filter(|name| name.starts_with(word)).collect();
        Ok((start, matching.into_iter().cloned().collect()))
    }
}

impl Validator for Words {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        Ok(if is_unfinished(context.input()) {
            ValidationResult::Incomplete
        } else {
            ValidationResult::Valid(None)
        })
    }
}

impl Hinter for Words {
    type Hint = String;
}
impl Highlighter for Words {}
impl Helper for Words {}

/// Whether the parser runs out of text, rather than into a mistake. Two empty lines give up.
fn is_unfinished(input: &str) -> bool {
    let mut rhai = rhai::Engine::new_raw();
    rhai.set_max_expr_depths(256, 256)
        .set_optimization_level(rhai::OptimizationLevel::None);
    // Plain Rhai has no `@`, and any other operator parses alike.
    let Err(error) = rhai.compile(input.replace('@', "*") + "\n") else {
        return false;
    };
    let ran_out = match error.err_type() {
        ParseErrorType::BadInput(LexError::UnterminatedString) => {
            input.matches('`').count() % 2 == 1
        }
        _ => error.position().line() > Some(input.split('\n').count()),
    };
    ran_out && !input.starts_with('?') && !input.ends_with("\n\n")
}

#[cfg(test)]
mod tests {
    use super::is_unfinished;

    #[test]
    fn only_input_that_more_lines_could_finish_is_waited_for() {
        for input in [
            "fn f(x) {",
            "Sequential([\nDense(1),",
            "let y = a @",
            "print(`one",
            "f(\")\" // )",
            "#{ a:",
        ] {
            assert!(is_unfinished(input), "{input}");
        }
        for input in [
            "",
            "a @ b",
            "let x = 1",
            "print(\"(\")",
            "1 // (",
            "f(1))",
            "let = (",
            "print(\"open",
            "f(\n\n",
            "?",
        ] {
            assert!(!is_unfinished(input), "{input}");
        }
    }
}
