//! How strings get past a plan, which holds only numbers.
//!
//! Before each batch runs, every layer that reads a string input encodes it on the host, and those
//! numbers are the plan's inputs. While the plan is recorded, the model is given a stand-in for the
//! strings, from which each such layer takes its own numbers.

use alloc::{rc::Rc, vec::Vec};
use core::cell::RefCell;

use crate::{
    DType, Engine, Result, Shape, Tensor,
    ext::{EngineExt, host_value, stand_in_for_strings},
    nn::{Call, Layer},
};

pub(crate) enum StandIn {
    /// Gathers the layers that read it.
    Probe(Rc<RefCell<Vec<Layer>>>),
    /// What each of those has made of the strings.
    Encoded(Vec<(Layer, Tensor)>),
}

impl StandIn {
    pub fn into_tensor(self, engine: &Engine, shape: Shape) -> Result<Tensor> {
        stand_in_for_strings(engine, shape, Rc::new(self))
    }
}

/// What the layer of `call` makes of its strings on the host. `blank` gives a tensor like that, for
/// when only its type is wanted.
pub(super) fn encoded(call: &Call, blank: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let strings = &call.inputs[0];
    ensure!(
        strings.dtype() == DType::String,
        Argument,
        "it takes strings, not {}",
        strings.dtype();
        "give the Input the dtype \"string\"; IntegerLookup is for numbers"
    );
    match host_value(strings) {
        Some(StandIn::Probe(readers)) => {
            if !readers.borrow().contains(call.layer) {
                readers.borrow_mut().push(call.layer.clone());
            }
            blank()
        }
        Some(StandIn::Encoded(all)) => {
            let own = all.iter().find(|(layer, _)| layer == call.layer);
            own.map(|(_, numbers)| numbers.clone()).ok_or_else(|| {
                error!(
                    Argument,
                    "it reads the strings only in training, where it must always do so"
                )
            })
        }
        None if strings.as_strings().is_ok() => {
            call.layer.with_vocabulary()?.encode_strings(strings)
        }
        None if strings.engine().is_inferring_types() => blank(),
        None => bail!(
            Argument,
            "strings cannot be part of an exported or a planned function";
            "make a Model of the layers after this one, and give that the numbers"
        ),
    }
}
