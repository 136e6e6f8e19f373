//! Several ranks running one script: only the first writes files, and a search passes messages
//! between them.

use nnscript_core::Result as EngineResult;
use nnscript_engine::parallel::barrier;

use crate::fault::{Fault, Result};
use crate::runner::Run;

/// The functions that write a file and give nothing back.
const WRITERS: [&str; 8] = [
    "export_onnx",
    "plot",
    "plot_journal",
    "save",
    "save_img",
    "save_lora_weights",
    "save_pretrained",
    "write_csv",
];

/// Messages between the [ranks](nnscript_core::Ranks) of a job. One thread at a time uses either.
pub trait Mailbox: Sync {
    /// Returns once the message is on its way, which may be when it has been received.
    fn send(&self, rank: usize, message: &[u8]) -> EngineResult<()>;

    /// A message that has arrived, with its sender's rank. It does not wait for one.
    fn receive(&self) -> EngineResult<Option<(usize, Vec<u8>)>>;
}

pub(crate) fn is_writer(function: &str) -> bool {
    WRITERS.contains(&function)
}

impl Run {
    /// Whether it writes the files, as rank 0 does, and as any does that works alone.
    pub fn is_first_rank(&self) -> bool {
        self.engine.ranks().is_none_or(|ranks| ranks.rank() == 0)
    }

    /// Has the first rank call `write`, between two meetings so that no rank reads too early or too
    /// late. If it fails there, it fails everywhere.
    pub fn on_first_rank<T>(
        &self,
        call: &str,
        write: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let place = format!("a call of {call}");
        barrier(&self.engine, &place, &[], false)?;
        let written = self.is_first_rank().then(write).transpose();
        if barrier(&self.engine, &place, &[], written.is_err())? {
            written.and(Err(Fault::file(format!("{call} failed on rank 0"))))
        } else {
            written
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_function_that_takes_a_path_is_known_to_read_it_or_to_write_it() {
        let reference = crate::command::manual::reference();
        let usages = reference
            .lines()
            .filter_map(|line| line.strip_prefix("| `")?.split_once('`')?.0.split_once('('));
        let with_paths = usages.filter(|(_, parameters)| {
            parameters
                .split([',', ')'])
                .any(|name| name.trim() == "path")
        });
        let names = with_paths.filter_map(|(name, _)| name.rsplit('.').next());
        let writers = names.filter(|name| {
            !["load", "read", "from"]
                .iter()
                .any(|verb| name.starts_with(verb))
        });
        assert_eq!(
            std::collections::BTreeSet::from_iter(writers),
            WRITERS.into()
        );
    }
}
