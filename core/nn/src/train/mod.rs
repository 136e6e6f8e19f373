//! Losses, metrics, optimizers, and the loops that use them. Every loop replays a
//! [`Plan`](nnscript_engine::Plan).

// Each module depends only on those in the rows below it:
//
//     jit                          any function as a plan, and as the step of a fit
//     fit                          the training loop, its options and its backups
//     callbacks, inference         hooks into that loop; `evaluate` and `predict`
//     runner                       runs a recorded function over batches, within a memory budget
//     compile                      a model's optimizer, losses and metrics
//     metrics
//     data, loss, optimizer
//     bytes, logs

mod bytes;
pub(crate) mod callbacks;
mod compile;
pub(crate) mod data;
mod fit;
mod inference;
pub(crate) mod jit;
mod logs;
mod loss;
pub mod metrics;
mod optimizer;
mod runner;
#[cfg(test)]
mod tests;

pub use callbacks::{
    Callback, CallbackState, Direction, EarlyStopping, Event, LearningRateScheduler, Monitor,
    Progress, ReduceLROnPlateau,
};

pub use compile::{Objective, Precision};
pub use data::{Batch, Batching, Data, IntoBatch, Windows};
pub use fit::{Backup, Fit};
pub use jit::Jit;
pub use logs::{History, Logs};
pub use loss::{Loss, LossReduction};
pub use metrics::{base::Metric, state::MetricState};
pub use optimizer::{
    Adadelta, Adagrad, Adam, AdamW, Adamax, CustomOptimizer, Lamb, Lion, Nadam, Optimizer,
    OptimizerState, RmsProp, Sgd, Update, UpdateRule,
    schedules::{self, Schedule},
};
pub use runner::Footprint;
