//! A kernel that a low-rank adapter can be put on.

use alloc::rc::Rc;
use core::cell::RefCell;

use super::{Layer, builder::Builder};
use crate::{
    DType, Result, Shape, Spec, Tensor, Variable,
    ext::VariableExt,
    nn::{
        Initializer,
        initializers::{HeUniform, Zeros},
    },
};

/// Adds `alpha / rank * a @ b` to a kernel, seen as a matrix.
#[derive(Clone)]
pub(in crate::nn) struct Adapter {
    pub a: Variable,
    pub b: Variable,
    pub alpha: f64,
}

impl Adapter {
    pub fn rank(&self) -> usize {
        self.b.shape()[0]
    }

    fn scale(&self) -> f64 {
        self.alpha / self.rank() as f64
    }
}

/// Clones share the adapter, so a layer's forward pass sees one that is put on later.
#[derive(Clone)]
pub(in crate::nn) struct Kernel {
    pub variable: Variable,
    /// Its shape with the axes of the input as one, and those of the output as another.
    matrix: Shape,
    adapter: Rc<RefCell<Option<Adapter>>>,
}

impl Kernel {
    /// Its values, with what the adapter adds.
    pub fn value(&self) -> Result<Tensor> {
        let base = self.variable.value()?;
        let Some(adapter) = self.adapter() else {
            return Ok(base);
        };
        let change = adapter
            .a
            .value()?
            .matmul(&adapter.b.value()?)?
            .mul(adapter.scale())?;
        base.add(change.reshape_to(base.shape())?)
    }

    /// `x` times it. With an adapter, neither pass makes anything of the kernel's size.
    pub fn project(&self, x: &Tensor) -> Result<Tensor> {
        let y = x.matmul(&self.variable.value()?.reshape_to(self.matrix)?)?;
        let Some(adapter) = self.adapter() else {
            return Ok(y);
        };
        let narrow = x.matmul(&adapter.a.value()?)?.mul(adapter.scale())?;
        y.add(narrow.matmul(&adapter.b.value()?)?)
    }

    pub fn adapter(&self) -> Option<Adapter> {
        self.adapter.borrow().clone()
    }

    /// An adapter for it that adds nothing yet.
    pub fn new_adapter(&self, rank: usize, alpha: f64) -> Result<Adapter> {
        let factor = |initializer: Initializer, shape| {
            initializer.variable(self.variable.engine(), Spec::new(shape, DType::F32)?)
        };
        Ok(Adapter {
            a: factor(HeUniform::new().into(), [self.matrix[0], rank])?,
            b: factor(Zeros::new().into(), [rank, self.matrix[1]])?,
            alpha,
        })
    }

    /// Checks an adapter that was stored.
    pub fn check(&self, Adapter { a, b, alpha }: &Adapter) -> Result<()> {
        let rank = b.shape().first().copied().unwrap_or(0);
        ensure!(
            rank > 0
                && alpha.is_finite()
                && a.spec() == Spec::new([self.matrix[0], rank], DType::F32)?
                && b.spec() == Spec::new([rank, self.matrix[1]], DType::F32)?,
            Shape,
            "an adapter of {} and {}, with alpha {alpha}, does not suit {:?}",
            a.spec(),
            b.spec(),
            self.variable
        );
        Ok(())
    }

    pub fn set_adapter(&self, adapter: Option<Adapter>) {
        self.adapter.replace(adapter);
        self.name_adapter();
    }

    pub fn name_adapter(&self) {
        if let (Some(Adapter { a, b, .. }), Some(name)) = (self.adapter(), self.variable.name()) {
            a.set_name(&[&name, " lora a"].concat());
            b.set_name(&[&name, " lora b"].concat());
        }
    }
}

impl Builder {
    /// Lets LoRA adapt one of its weights, whose first `input_axes` meet the input.
    pub(in crate::nn) fn adaptable(
        &mut self,
        variable: Variable,
        input_axes: usize,
    ) -> Result<Kernel> {
        let shape = variable.shape();
        let (from, to) = shape.split_at(input_axes);
        let kernel = Kernel {
            matrix: Shape::new([from.iter().product(), to.iter().product()])?,
            variable,
            adapter: Rc::default(),
        };
        self.kernels.push(kernel.clone());
        Ok(kernel)
    }
}

impl Layer {
    /// Has a `Dense` or an `Embedding` that is not built yet keep its matrix in `bfloat16`, and freezes it,
    /// since most steps of training would be rounded away. It still computes in `float32`.
    pub fn freeze_in_bfloat16(&self) -> Result<()> {
        ensure!(
            matches!(self.class_name(), "Dense" | "Embedding") && self.built().is_none(),
            Argument,
            "{self:?} cannot be kept in bfloat16";
            "that is for a Dense or an Embedding that has not seen an input"
        );
        self.0.kernel_dtype.set(DType::BF16);
        self.set_trainable(false);
        Ok(())
    }

    /// Its own weights that can take an adapter.
    pub(in crate::nn) fn kernels(&self) -> &[Kernel] {
        self.built().map_or(&[], |(builder, _)| &builder.kernels)
    }

    pub(crate) fn merged_value(&self, weight: &Variable) -> Result<Tensor> {
        let mut kernels = self.kernels().iter();
        match kernels.find(|kernel| kernel.variable.identity() == weight.identity()) {
            Some(kernel) => kernel.value(),
            None => weight.value(),
        }
    }

    /// The variables of its own adapters.
    pub(in crate::nn) fn adapter_weights(&self) -> impl Iterator<Item = Variable> {
        self.kernels()
            .iter()
            .filter_map(Kernel::adapter)
            .flat_map(|adapter| [adapter.a, adapter.b])
    }
}
