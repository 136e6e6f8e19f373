//! What a running script needs from the program around it. The library itself never prints or
//! exits.

use std::time::Duration;

use nnscript_core::train::Logs;

/// Receives a script's output and can stop it. Only [`print`](Host::print) has to be written.
pub trait Host {
    /// A result: text from `print`, `summary` or `assert_no_leak`, without its last newline.
    fn print(&self, text: &str);

    /// Something that the user should know, but that does not stop the script.
    fn warn(&self, _text: &str) {}

    /// How a `fit` or a `search` is going, unless it was given `verbose: 0`.
    fn progress(&self, _progress: Progress) {}

    /// Asked between a script's operations and between batches, so it must be cheap. `true` ends
    /// the run.
    fn is_cancelled(&self) -> bool {
        false
    }

    /// The whole process's memory, for `memory()` and `assert_no_leak`.
    fn process_memory(&self) -> ProcessMemory {
        ProcessMemory::default()
    }

    /// With this, the ranks of the engine share a search's trials. Without, each trial runs on all
    /// of them.
    ///
    /// This is for the [command](crate::command), and outside the compatibility promise.
    fn mailbox(&self) -> Option<&dyn crate::command::Mailbox> {
        None
    }
}

/// A moment in a model's work.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// Part of the way through an epoch. It comes about ten times a second.
    Training(Status<'a>),
    /// An epoch and its validation are over.
    EpochEnded(Status<'a>),
    /// Text for the user, such as what a `verbose` callback did, or a search's ranking.
    Notice(&'a str),
    /// A `search` has begun, or one of its trials has ended.
    #[non_exhaustive]
    Searching {
        /// The trials that have ended.
        done: usize,
        /// All that there will be.
        trials: usize,
        /// The best score, the time left and the like, on one line.
        text: &'a str,
    },
    /// More of a pretrained model's file has come.
    #[non_exhaustive]
    Downloading {
        /// Its name.
        file: &'a str,
        /// The bytes so far.
        done: u64,
        /// All that there will be, if that is known.
        bytes: Option<u64>,
    },
    /// A round of `assert_no_leak` has ended. If the last round's verdict is a leak, an error follows.
    #[non_exhaustive]
    LeakCheck {
        /// The rounds that have ended.
        done: usize,
        /// All that there will be.
        rounds: usize,
    },
    /// The `fit`, the `search` or the download is over, whether or not it got to the end.
    Stopped,
    /// An `evaluate` or a `predict` that was given `verbose: 1` is over.
    #[non_exhaustive]
    Done {
        /// Which of the two.
        call: &'a str,
        /// How long it took.
        elapsed: Duration,
        /// The loss and the metrics, if there are any.
        logs: &'a Logs,
    },
}

/// How far a `fit` has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Status<'a> {
    /// The epoch, counted from 1.
    pub epoch: usize,
    /// The last epoch.
    pub epochs: usize,
    /// The steps done in this epoch.
    pub step: usize,
    /// The steps in an epoch.
    pub steps: usize,
    /// The time since this epoch began.
    pub elapsed: Duration,
    /// The loss and the metrics so far.
    pub logs: &'a Logs,
}

/// A process's memory in bytes, with `None` for what the host cannot tell.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessMemory {
    /// Allocated and not yet freed.
    pub heap_bytes: Option<usize>,
    /// Resident now.
    pub rss_bytes: Option<usize>,
    /// The most that has been resident.
    pub peak_rss_bytes: Option<usize>,
}
