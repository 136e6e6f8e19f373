//! An operation that holds a program of its own, such as a loop. The engine makes its kernel out of
//! other kernels, so a back end never sees one.

use alloc::{boxed::Box, rc::Rc, vec::Vec};
use core::fmt;

use super::{rules::*, *};
use crate::{backend::Kernel, tensor::Engine};

/// A [`scan`](crate::control::scan) or a [custom gradient](crate::control::custom_gradient). It
/// appears only in programs that are to be planned, and is never stored.
#[derive(Clone)]
pub struct Subprogram(pub(crate) Rc<dyn Nested>);

pub(crate) trait Nested {
    fn name(&self) -> &'static str;

    /// The types of the inputs that it was made for, and of its outputs.
    fn types(&self) -> &[Vec<TensorType>; 2];

    /// A gradient for each input that is wanted, in order.
    fn gradients(&self, at: &Backward) -> Result<Vec<Tensor>>;

    fn kernel(&self, engine: &Engine) -> Result<Box<dyn Kernel>>;

    /// Whether a gradient reaches this input.
    fn is_differentiable_in(&self, input: usize) -> bool;
}

impl fmt::Debug for Subprogram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.name())
    }
}

impl Rules for Subprogram {
    fn blanks(_: &mut dyn FnMut(Self)) {}

    fn signature(&self) -> Signature {
        Signature {
            name: self.0.name(),
            operands: Operands::Any,
            execution: Execution::Kernel,
            activations: Activations::Made,
            bfloat16: Bfloat16::None,
        }
    }

    fn attributes(&mut self, _: Visit) -> Result<()> {
        Ok(())
    }

    fn outputs(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let [own, outputs] = self.0.types();
        ensure!(
            own.iter().eq(inputs.iter().copied()),
            Shape,
            "this {} was recorded for other inputs",
            self.0.name()
        );
        Ok(outputs.clone())
    }

    fn gradient(&self, at: &Backward, input: usize) -> Result<Option<Tensor>> {
        if !self.0.is_differentiable_in(input) {
            return Ok(None);
        }
        if at.shared_tensors.get().is_none() {
            let _ = at.shared_tensors.set(self.0.gradients(at)?);
        }
        let place = at.wanted[..input]
            .iter()
            .filter(|&&is_wanted| is_wanted)
            .count();
        Ok(at.shared_tensors.get().map(|all| all[place].clone()))
    }

    fn along_batch(&self, _: &[Sharded], _: usize) -> AlongBatch<'_> {
        AlongBatch::Mixes
    }
}
