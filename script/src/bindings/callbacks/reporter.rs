//! Tells the host how a fit is going.

use std::time::Duration;

use nnscript_core::train::{self, Event};
use rhai::Instant;

use crate::runner::Run;
use crate::{Progress, Status};

/// Reading the logs waits for the device, so it is not done after every batch.
const REPORT_EVERY: Duration = Duration::from_millis(100);

pub(in crate::bindings) struct Reporter<'a> {
    run: &'a Run,
    verbosity: i64,
    epoch_began: Instant,
    last_report: Option<Instant>,
}

impl<'a> Reporter<'a> {
    pub fn new(run: &'a Run, verbosity: i64) -> Self {
        Self {
            run,
            verbosity,
            epoch_began: Instant::now(),
            last_report: None,
        }
    }

    fn report(&self, progress: &train::Progress, has_ended: bool) -> nnscript_core::Result<()> {
        let epoch = progress.epoch();
        let epochs = progress.epochs();
        let step = progress.step();
        let steps = progress.steps();
        let elapsed = self.epoch_began.elapsed();
        let logs = &progress.logs()?;
        let status = Status {
            epoch: epoch + 1,
            epochs,
            step: step + 1,
            steps,
            elapsed,
            logs,
        };
        self.run.host.progress(if has_ended {
            Progress::EpochEnded(status)
        } else {
            Progress::Training(status)
        });
        Ok(())
    }
}

impl train::Callback for Reporter<'_> {
    fn on(&mut self, event: Event, progress: &mut train::Progress) -> nnscript_core::Result<()> {
        match event {
            Event::EpochBegin => (self.epoch_began, self.last_report) = (Instant::now(), None),
            Event::BatchEnd
                if self.verbosity == 1
                    && self
                        .last_report
                        .is_none_or(|last| last.elapsed() >= REPORT_EVERY) =>
            {
                self.last_report = Some(Instant::now());
                self.report(progress, false)?;
            }
            Event::EpochEnd if self.verbosity > 0 => self.report(progress, true)?,
            Event::Warning => self.run.warn(progress.message()),
            Event::Notice => {
                self.run
                    .host
                    .progress(Progress::Notice(&nnscript_io::names::printable(
                        progress.message(),
                    )))
            }
            _ => {}
        }
        Ok(())
    }
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        if self.verbosity > 0 {
            self.run.host.progress(Progress::Stopped);
        }
    }
}
