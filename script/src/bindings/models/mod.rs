//! Script functions that build, train, judge and save models.

pub(crate) mod building;
pub(crate) mod compile;
pub(crate) mod lora;
pub(crate) mod metrics;
pub(crate) mod plot;
pub(crate) mod pretrained;
pub(crate) mod saving;
#[cfg(feature = "tokenizer")]
pub(crate) mod tokenizer;
pub(crate) mod training;
pub(crate) mod validation;
