//! Losses, metrics, optimizers, and the loops that use them. Every loop replays a [`Plan`](crate::Plan).

mod backup;
pub(crate) mod best;
mod callback;
mod checks;
mod compile;
mod data;
mod feed;
mod fit;
mod footprint;
mod logs;
mod loss;
mod metric;
pub mod metrics;
mod monitors;
mod optimizer;
pub(crate) mod order;
mod pass;
mod running;
pub mod schedules;
mod score;
mod step;
mod targets;
#[cfg(test)]
mod tests;
mod totals;
mod updates;

pub use backup::Backup;
pub use best::Direction;
pub use callback::{Callback, CallbackState, Event, LearningRateScheduler, Progress};
pub(crate) use compile::Compiled;
pub use compile::{Objective, Precision};
pub use data::{Batch, Batching, Data, Windows};
pub use fit::Fit;
pub use footprint::Footprint;
pub use logs::{History, Logs};
pub use loss::Loss;
pub use metric::Metric;
pub use monitors::{EarlyStopping, Monitor, ReduceLROnPlateau};
pub use optimizer::{Optimizer, OptimizerState};
use order::Order;
pub use schedules::Schedule;
pub use updates::{Adagrad, Adam, AdamW, RmsProp, Sgd};
