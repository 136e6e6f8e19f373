//! What listens to a `fit`: the script's closures, and the host's progress display.

use std::time::Duration;

use nnscript_core::train::{self, Event, Fit, LearningRateScheduler, Logs, Monitor};
use rhai::{Dynamic, FnPtr, Instant, Map};

use super::call::{Call, Site};
use super::classes::Instance;
use super::convert::{from_script, map, size};
use super::csv_log::CsvLog;
use super::registry::{Function, function};
use crate::fault::Result;
use crate::runner::Run;
use crate::{Progress, Status};

/// Reading the logs waits for the device, so it is not done after every batch.
const REPORT_EVERY: Duration = Duration::from_millis(100);

const HOOKS: [(&str, Event); 8] = [
    ("on_epoch_begin", Event::EpochBegin),
    ("on_epoch_end", Event::EpochEnd),
    ("on_train_begin", Event::TrainBegin),
    ("on_train_end", Event::TrainEnd),
    ("on_train_batch_begin", Event::BatchBegin),
    ("on_train_batch_end", Event::BatchEnd),
    ("on_batch_begin", Event::BatchBegin),
    ("on_batch_end", Event::BatchEnd),
];

/// A description with no state, so one can serve many fits.
#[derive(Clone)]
pub(super) enum Callback {
    Lambda(Vec<(Event, FnPtr)>),
    Schedule(FnPtr),
    Log(CsvLog),
    /// One of the engine's own, by its class's name.
    Monitor(&'static str, Monitor),
}

from_script!(Callback: "a callback", |value| match value.read_lock::<Instance>() {
    Some(instance) => instance.value.downcast().cloned().map(|monitor| Callback::Monitor(instance.class.name, monitor)),
    None => value.read_lock::<Callback>().map(|callback| callback.clone()),
});

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            format!("LambdaCallback(#{{ {} }})", HOOKS.map(|(name, _)| name).join(", ")),
            "Closures to call during a fit: `|epoch, logs|`, `|logs|` for the whole training, and `|batch, logs|`.",
            lambda,
        ),
        function(
            "LearningRateScheduler(schedule)",
            "Sets each epoch's learning rate to what `|epoch, rate| ..` gives.",
            |call| Ok(Callback::Schedule(call.get("schedule")?)),
        ),
        function(
            "CSVLogger(filename, separator = \",\", append = false)",
            "Writes a row to a CSV file at the end of each epoch.",
            |call| {
                let separator = super::files::delimiter(call, "separator")?.unwrap_or(b',');
                Ok(Callback::Log(CsvLog {
                    path: call.get("filename")?,
                    separator,
                    append: call.get("append")?,
                }))
            },
        ),
    ]
}

fn lambda(call: &Call) -> Result<Callback> {
    let mut hooks = Vec::new();
    for (name, event) in HOOKS {
        hooks.extend(call.get::<Option<FnPtr>>(name)?.map(|closure| (event, closure)));
    }
    Ok(Callback::Lambda(hooks))
}

impl Callback {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Lambda(_) => "LambdaCallback",
            Self::Monitor(name, _) => name,
            Self::Log(_) => "CSVLogger",
            Self::Schedule(_) => "LearningRateScheduler",
        }
    }

    pub fn attach<'a>(&'a self, options: Fit<'a>, site: Site<'a>) -> Fit<'a> {
        let relay = &site.run.relay;
        match self {
            Self::Lambda(hooks) => hooks.iter().fold(options, |options, (event, closure)| {
                options.on(*event, move |progress| relay.send(notify(site, closure, *event, progress)))
            }),
            Self::Monitor(_, monitor) => options.monitor(monitor.clone()),
            Self::Log(log) => options.callback(log.start(relay)),
            Self::Schedule(closure) => options.callback(LearningRateScheduler(move |epoch, rate: f64| {
                let rate = site.invoke(closure, "|epoch, rate|", [size(epoch), rate.into()]);
                relay.send(rate.and_then(|rate| site.convert(&rate, "what a learning rate schedule gives")))
            })),
        }
    }
}

fn notify(site: Site, closure: &FnPtr, event: Event, progress: &train::Progress) -> Result<()> {
    let logs = Dynamic::from(logs_map(&progress.logs()?));
    match event {
        Event::EpochBegin | Event::EpochEnd => {
            site.invoke(closure, "|epoch, logs|", [size(progress.epoch), logs])
        }
        Event::BatchBegin | Event::BatchEnd => {
            site.invoke(closure, "|batch, logs|", [size(progress.step), logs])
        }
        _ => site.invoke(closure, "|logs|", [logs]),
    }
    .map(drop)
}

pub(super) fn logs_map(logs: &Logs) -> Map {
    map(logs.iter().map(|(name, value)| (name, value.into())))
}

/// Tells the host how a fit is going.
pub(super) struct Reporter<'a> {
    run: &'a Run,
    verbosity: i64,
    epoch_began: Instant,
    last_report: Option<Instant>,
}

impl<'a> Reporter<'a> {
    pub fn new(run: &'a Run, verbosity: i64) -> Self {
        Self { run, verbosity, epoch_began: Instant::now(), last_report: None }
    }

    fn report(&self, progress: &train::Progress, has_ended: bool) -> nnscript_core::Result<()> {
        let train::Progress { epoch, epochs, step, steps, .. } = *progress;
        let (elapsed, logs) = (self.epoch_began.elapsed(), &progress.logs()?);
        let status = Status { epoch: epoch + 1, epochs, step: step + 1, steps, elapsed, logs };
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
                    && self.last_report.is_none_or(|last| last.elapsed() >= REPORT_EVERY) =>
            {
                self.last_report = Some(Instant::now());
                self.report(progress, false)?;
            }
            Event::EpochEnd if self.verbosity > 0 => self.report(progress, true)?,
            Event::Warning => self.run.warn(&progress.message),
            Event::Notice => {
                self.run.host.progress(Progress::Notice(&crate::names::printable(&progress.message)))
            }
            _ => {}
        }
        Ok(())
    }
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        self.run.host.progress(Progress::Stopped);
    }
}
