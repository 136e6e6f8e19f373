//! A function of another language, given as an option.

use alloc::{rc::Rc, vec::Vec};
use core::any::Any;

use super::Value;
use crate::{Result, Tensor};

type Call = dyn Fn(&str, Vec<Value>) -> Result<Value>;

/// A function of tensors, as a model calls it.
pub(crate) type Function = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>;

/// What the recordings of a [`Function`] leave open.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sizing {
    /// The first axis, which counts samples.
    Batch,
    /// Nothing, as for a function of a weight.
    Exact,
}

/// A function that a [`Value::Object`] can hold, for an option such as an activation.
#[derive(Clone)]
pub struct Closure {
    pub(crate) call: Rc<Call>,
    /// Makes a layer that records the function. It is a pointer so that a program which has no
    /// closures, as on a microcontroller, links none of the code for that.
    pub(crate) to_layer: fn(Rc<Function>, Sizing) -> Value,
}

impl Closure {
    /// Calls it. `parameters` are those that it should have, as in `|shape|`.
    pub(crate) fn call(&self, parameters: &str, arguments: Vec<Value>) -> Result<Value> {
        (self.call)(parameters, arguments)
    }

    /// The layer that is `function`.
    pub(crate) fn layer<L: Any + Clone>(
        &self,
        sizing: Sizing,
        function: impl Fn(&Self, &[Tensor]) -> Result<Vec<Tensor>> + 'static,
    ) -> L {
        let closure = self.clone();
        let layer = (self.to_layer)(Rc::new(move |inputs| function(&closure, inputs)), sizing);
        layer
            .downcast::<L>()
            .expect("the pointer makes a layer")
            .clone()
    }

    /// The layer that calls it with one tensor, and gives one.
    pub(crate) fn unary<L: Any + Clone>(&self, parameters: &'static str, sizing: Sizing) -> L {
        self.layer(sizing, move |closure, inputs| {
            let result = closure.call(parameters, alloc::vec![Value::tensor(&inputs[0])])?;
            Ok(alloc::vec![result.to_tensor(&inputs[0])?])
        })
    }
}

impl Value {
    pub(crate) fn tensor(tensor: &Tensor) -> Self {
        Self::object("a tensor", tensor.clone())
    }

    /// What a closure gave: a tensor, or a number for the engine of `like`.
    pub(crate) fn to_tensor(&self, like: &Tensor) -> Result<Tensor> {
        match *self {
            Self::Float(number) => like.engine().scalar(number),
            Self::Int(number) => like.engine().scalar(number as f64),
            _ => self
                .downcast()
                .cloned()
                .ok_or_else(|| self.unexpected("a tensor from the closure")),
        }
    }
}
