//! The command's [`Host`]: results go to stdout, progress and warnings to stderr, and Ctrl-C
//! cancels.

use std::cell::RefCell;
use std::io::{ErrorKind, IsTerminal, Write, stderr, stdout};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use nnscript::{Host, ProcessMemory, Progress, Status};
use nnscript_core::train::Logs;

use crate::{EXIT_FAILED, EXIT_INTERRUPTED, job};

/// What a shell reports for a program that a closed pipe has ended.
const EXIT_BROKEN_PIPE: i32 = 141;
/// A smaller file comes too quickly to be worth a mention.
const NOTABLE_DOWNLOAD_BYTES: u64 = 5_000_000;
const DOWNLOAD_BAR: &str =
    "{prefix}  {bytes}/{total_bytes} {bar:20.green/white.dim} {bytes_per_sec}, {eta} left";
const BAR: &str = "{prefix}  {pos}/{len} {bar:20.green/white.dim} {wide_msg}";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes Ctrl-C cancel the run, and a second one end the process.
pub fn catch_ctrl_c() {
    // If there can be no handler, Ctrl-C still ends the process.
    let _ = ctrlc::set_handler(|| {
        if INTERRUPTED.swap(true, Relaxed) {
            std::process::exit(EXIT_INTERRUPTED.into());
        }
    });
}

/// Readies Ctrl-C to cancel another script.
pub fn forget_ctrl_c() {
    INTERRUPTED.store(false, Relaxed);
}

/// Writes a line to stdout, or ends the process if that fails.
pub fn say(text: &str) {
    match writeln!(stdout(), "{text}") {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(EXIT_BROKEN_PIPE),
        Err(error) => {
            tell(format_args!("error: cannot write to stdout: {error}"));
            std::process::exit(EXIT_FAILED.into());
        }
    }
}

/// Writes a line to stderr. If that fails, there is nowhere to say so.
pub fn tell(line: impl std::fmt::Display) {
    let _ = stderr().write_all(format!("{line}\n").as_bytes());
}

pub struct Terminal {
    quiet: bool,
    bar: RefCell<Option<ProgressBar>>,
}

impl Terminal {
    pub fn new(quiet: bool) -> Self {
        Self {
            quiet,
            bar: RefCell::default(),
        }
    }

    fn draw_bar(&self, heading: String, [done, all]: [usize; 2], message: String) {
        let mut bar = self.bar.borrow_mut();
        let bar = bar.get_or_insert_with(|| new_bar(BAR, all as u64));
        bar.update(|state| {
            state.set_len(all as u64);
            state.set_pos(done as u64);
        });
        bar.set_prefix(heading);
        bar.set_message(message);
    }

    fn draw_download(&self, file: &str, done: u64, bytes: u64) {
        let mut bar = self.bar.borrow_mut();
        let bar = bar.get_or_insert_with(|| {
            // The bar shows only on a terminal.
            if !stderr().is_terminal() {
                tell(format_args!("Downloading {file}, {}", HumanBytes(bytes)));
            }
            new_bar(DOWNLOAD_BAR, bytes).with_prefix(file.to_owned())
        });
        bar.set_position(done);
    }

    fn clear_bar(&self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }
}

impl Host for Terminal {
    fn print(&self, text: &str) {
        self.clear_bar();
        if job::is_first() {
            say(text);
        }
    }

    fn warn(&self, text: &str) {
        self.clear_bar();
        if job::is_first() {
            tell(format_args!("warning: {text}"));
        }
    }

    fn progress(&self, progress: Progress) {
        match progress {
            _ if self.quiet => {}
            Progress::Training(status) if stderr().is_terminal() => self.draw_bar(
                heading(status),
                [status.step, status.steps],
                figures(status),
            ),
            Progress::Training(_) => {}
            Progress::EpochEnded(status) => {
                self.clear_bar();
                let bar = if stderr().is_terminal() {
                    "━".repeat(20)
                } else {
                    "-".to_owned()
                };
                tell(format_args!(
                    "{}  {1}/{1} {bar} {2}",
                    heading(status),
                    status.step,
                    figures(status)
                ));
            }
            Progress::Searching {
                done, trials, text, ..
            } if stderr().is_terminal() => {
                self.draw_bar("Trial".into(), [done, trials], text.into())
            }
            Progress::Searching { text: "", .. } => {}
            Progress::Searching {
                done, trials, text, ..
            } => tell(format_args!("Trial {done}/{trials} - {text}")),
            Progress::Notice(text) => {
                self.clear_bar();
                tell(text);
            }
            Progress::Downloading {
                file,
                done,
                bytes: Some(bytes @ NOTABLE_DOWNLOAD_BYTES..),
                ..
            } => self.draw_download(file, done, bytes),
            Progress::Stopped => self.clear_bar(),
            Progress::Done {
                call,
                elapsed,
                logs,
                ..
            } => {
                self.clear_bar();
                tell(format_args!(
                    "{call} - {}{}",
                    duration(elapsed),
                    scores(logs)
                ));
            }
            _ => {}
        }
    }

    fn is_cancelled(&self) -> bool {
        INTERRUPTED.load(Relaxed)
    }

    fn mailbox(&self) -> Option<&dyn nnscript::command::Mailbox> {
        job::current().map(|job| job as _)
    }

    fn process_memory(&self) -> ProcessMemory {
        crate::process::memory()
    }
}

fn new_bar(template: &str, length: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length).with_style(style.progress_chars("━╸─"))
}

fn heading(Status { epoch, epochs, .. }: Status) -> String {
    format!(
        "Epoch {epoch:>width$}/{epochs}",
        width = epochs.to_string().len()
    )
}

fn figures(status: Status) -> String {
    let per_step = status.elapsed.div_f64(status.step.max(1) as f64);
    format!(
        "{} {}/step{}",
        duration(status.elapsed),
        duration(per_step),
        scores(status.logs)
    )
}

fn scores(logs: &Logs) -> String {
    let score = |(name, value): (&str, f64)| match value.abs() {
        0.0 | 1e-3..1e5 => format!(" - {name}: {value:.4}"),
        _ => format!(" - {name}: {value:.4e}"),
    };
    logs.iter().map(score).collect()
}

fn duration(duration: Duration) -> String {
    match duration.as_micros() {
        micros @ ..1000 => format!("{micros}us"),
        micros @ ..1_000_000 => format!("{}ms", micros / 1000),
        _ => format!("{:.1}s", duration.as_secs_f64()),
    }
}
