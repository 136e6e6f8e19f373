//! What `nnscript` and `nnscript-cuda` need beyond the public interface. They depend on one exact version of this
//! crate, so all this may change in any release, as may the methods that are marked `#[doc(hidden)]`.

pub use crate::{
    backend::device,
    ledger::Bytes,
    op::{Binary, Unary},
};
#[cfg(feature = "nn")]
pub use crate::{
    config::{
        class::{Class, Parameter},
        names::{choose, nearest, same_name},
        registry::classes,
        setting::Setting,
    },
    train::{callbacks::best::Best, data::order::Order},
};
