//! Losses, metrics, optimizers, and the loops that use them. Every loop replays a [`Plan`](crate::Plan).

mod callback;
mod data;
mod fit;
mod logs;
mod loss;
mod metric;
mod optimizer;
mod pass;
mod score;

pub use callback::{Callback, Event, LearningRateScheduler, Progress};
pub use data::{Batching, Data};
pub use fit::Fit;
pub use logs::{History, Logs};
pub use loss::Loss;
pub use metric::Metric;
pub use optimizer::{Adam, Optimizer, OptimizerState, Sgd};
pub(crate) use score::Compiled;
