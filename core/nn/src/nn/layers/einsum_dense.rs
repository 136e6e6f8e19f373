//! A dense layer over any axes.

use alloc::string::String;

use super::kit::*;
use crate::ops::Equation;

class! {
    /// `activation(einsum(equation, x, kernel) + bias)`
    pub EinsumDense: Layer (
        /// Such as `"abc,cde->abde"`, where the kernel is the second operand.
        equation: String,
        /// The output's sizes without the batch axis and any `...`. One that follows from the input
        /// may be `()`.
        output_shape: OneOrMore<Option<usize>> => POSITIVE,
    ) {
        /// The function applied last.
        activation: AnyActivation = Activation::Linear.into(),
        /// The letters of the output's axes along which the bias varies. With none there is no bias.
        bias_axes: Option<String> = None,
        /// The kernel's first values.
        kernel_initializer: Initializer = GlorotUniform::new().into(),
        /// The bias's first values.
        bias_initializer: Initializer = Zeros::new().into(),
        /// A penalty on the kernel.
        kernel_regularizer: Option<Regularizer> = None,
        /// A penalty on the bias.
        bias_regularizer: Option<Regularizer> = None,
        /// A constraint on the kernel.
        kernel_constraint: Option<Constraint> = None,
        /// A constraint on the bias.
        bias_constraint: Option<Constraint> = None,
    }
    positional: 10, unimplemented: [lora_rank]
}

impl EinsumDense {
    fn equation_for(&self, input: Shape) -> Result<Equation> {
        let kernel = self
            .equation
            .split_once(',')
            .and_then(|(_, rest)| rest.split_once("->"));
        let Some((kernel, _)) = kernel else {
            bail!(
                Argument,
                "the equation {:?} must name an input, a kernel and an output",
                self.equation;
                "write it like \"ab,bc->ac\""
            );
        };
        Equation::parse(&self.equation, &[input.rank(), kernel.trim().len()])
    }

    /// The size of the axis `label`, from the input or else from `output_shape`.
    fn size(&self, layer: &mut Builder, equation: &Equation, label: u8) -> Result<usize> {
        let named = Vec::from_iter(
            equation
                .output
                .iter()
                .skip(1)
                .filter(|it| it.is_ascii_alphabetic()),
        );
        let given = &self.output_shape.0;
        ensure!(
            named.len() == given.len(),
            Shape,
            "output_shape has {} size(s), but the equation {:?} needs {}",
            given.len(),
            self.equation,
            named.len()
        );
        let stated = named
            .iter()
            .position(|&&it| it == label)
            .and_then(|axis| given[axis]);
        let letter = char::from(label);
        let Some(axis) = equation.operands[0].iter().position(|&it| it == label) else {
            return stated.ok_or_else(|| {
                error!(Shape, "output_shape must give the size of axis {letter:?}")
            });
        };
        let size = layer.size_of(axis as isize)?;
        ensure!(
            stated.is_none_or(|stated| stated == size),
            Shape,
            "output_shape has {stated:?} for axis {letter:?}, but the input has shape {}",
            layer.input
        );
        Ok(size)
    }

    /// It starts at the first of its axes, and has size one on any others after that.
    fn bias_shape(
        &self,
        layer: &mut Builder,
        equation: &Equation,
        axes: &str,
    ) -> Result<Vec<usize>> {
        ensure!(
            !axes.is_empty()
                && axes
                    .bytes()
                    .all(|it| it.is_ascii_alphabetic() && equation.output.contains(&it)),
            Argument,
            "bias_axes {axes:?} must be letters of the output of {:?}",
            self.equation
        );
        let varies = |label: &u8| axes.as_bytes().contains(label);
        let labels = equation.output.iter().skip_while(|label| !varies(label));
        labels
            .map(|label| {
                if varies(label) {
                    self.size(layer, equation, *label)
                } else {
                    Ok(1)
                }
            })
            .try_vec()
    }
}

impl Definition for EinsumDense {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        layer.fix_rank();
        let equation = self.equation_for(layer.input)?;
        let labels = &equation.operands[1];
        let shape = Shape::new(
            labels
                .iter()
                .map(|&label| self.size(layer, &equation, label))
                .try_vec()?,
        )?;
        let mut fans = [1, 1];
        for (label, size) in labels.iter().zip(&*shape) {
            fans[usize::from(equation.output.contains(label))] *= size;
        }
        let kernel = layer.kernel(
            "kernel",
            shape,
            Shape::new(fans)?,
            &self.kernel_initializer,
            &self.kernel_regularizer,
        )?;
        let kernel = layer.constrain(kernel, &self.kernel_constraint)?;
        let input_axes = kernel.shape().rank().saturating_sub(1);
        let kernel = layer.adaptable(kernel, input_axes)?;

        let bias = self.bias_axes.as_ref().map(|axes| {
            let shape = self.bias_shape(layer, &equation, axes)?;
            layer.weight(
                "bias",
                &shape,
                &self.bias_initializer,
                &self.bias_regularizer,
                &self.bias_constraint,
            )
        });
        let bias = bias.transpose()?;
        let width = self
            .output_shape
            .0
            .last()
            .copied()
            .flatten()
            .unwrap_or(crate::OPEN);
        let activation = self.activation.build(layer, width)?;
        unmasked(move |x, _| {
            activation.apply(&add_bias(
                equation.evaluate(&[x.clone(), kernel.value()?])?,
                &bias,
            )?)
        })
    }
}

impl Stock for EinsumDense {}
