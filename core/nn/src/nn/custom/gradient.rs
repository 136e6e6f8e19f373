//! A custom gradient as part of a model. The function's operations stay where they are, and its
//! results pass through a layer that holds the rule's program.

use alloc::{boxed::Box, vec::Vec};

use super::{Subgraph, as_symbol, stand_in};
use crate::{
    Result, Tensor, Variable,
    collect::TryVec,
    control::{self, GradientRule},
    ext::EngineExt,
    nn::{
        Builder, Context, Definition, Forward, Layer,
        layer::definition::{Stock, Takes},
    },
    program::{self, Traced},
};

/// The outputs of `function`, which also gives the rule for their gradient: from a gradient for
/// each output, one for each input. Any weight that it uses must be among the inputs.
///
/// ```
/// # use nnscript_nn::{prelude::*, nn::custom_gradient};
/// let engine = Engine::cpu();
/// let x = engine.scalar(2.7)?;
/// // Rounding, with the straight-through estimator.
/// let rounded = || {
///     custom_gradient(&[x.clone()], |x| {
///         Ok((vec![x[0].round()?], Box::new(|upstream| Ok(upstream.to_vec()))))
///     })
/// };
/// let (value, gradients) = engine.differentiate(&[(&x).into()], || rounded()?[0].square())?;
/// assert_eq!((value.item()?, gradients[0].item()?), (9.0, 6.0));
/// # Ok::<(), Error>(())
/// ```
pub fn custom_gradient<'a>(
    inputs: &[Tensor],
    function: impl FnOnce(&[Tensor]) -> Result<(Vec<Tensor>, GradientRule<'a>)>,
) -> Result<Vec<Tensor>> {
    let Some(engine) = inputs.first().map(Tensor::engine) else {
        bail!(
            Argument,
            "a function with a custom gradient needs an argument"
        );
    };
    if !program::is_building(inputs) {
        return control::custom_gradient(engine, inputs, function);
    }

    let arguments = inputs.iter().map(as_symbol).try_vec()?;
    let since = engine.new_id();
    let (results, rule) = program::trace(engine, || function(&arguments))?;
    let results = results.iter().map(as_symbol).try_vec()?;
    ensure!(
        !results.is_empty(),
        Argument,
        "a function with a custom gradient must give a tensor"
    );
    let used = program::captured(&results, since);
    let is_foreign = |it: &Tensor| {
        it.dtype().is_float()
            && !arguments
                .iter()
                .any(|argument| program::is_same_symbol(argument, it))
    };
    let has_foreign = used.iter().any(is_foreign);
    let forward = Subgraph::new(
        [&arguments[..], &used].concat(),
        &[],
        &results,
        &[],
        Traced::default(),
    )?;
    ensure!(
        !has_foreign && forward.trainable_weights().is_empty(),
        Argument,
        "a function with a custom gradient uses a weight or a tensor that is not among its \
         arguments, and which would get no gradient";
        "pass it as an argument"
    );

    let since = engine.new_id();
    // The arguments are inputs too, since the rule may have taken their sizes.
    let mut rule_inputs = Vec::from_iter(
        results
            .iter()
            .chain(&arguments)
            .map(|it| stand_in(engine, it.sizes().clone(), it)),
    );
    let (gradients, traced) =
        program::trace_function(engine, false, || rule(&rule_inputs[..results.len()]));
    let gradients = gradients?;
    control::check_gradients(&arguments, &gradients)?;
    let captured = program::captured(&gradients, since);
    rule_inputs.extend_from_slice(&captured);

    let rule = Subgraph::new(rule_inputs, &[], &gradients, &[], traced)?;
    let layer = Layer::of(CustomGradient::new(rule, results.len()));
    layer.apply_all(&[results, arguments, captured].concat(), Default::default())
}

class! {
    /// Takes a function's results, its arguments and what the rule has captured, and gives those
    /// results.
    pub(super) CustomGradient: Layer (
        /// From the same, with the results' gradients in their place, to the arguments' gradients.
        rule: Subgraph,
        /// How many results there are.
        results: usize,
    ) {}
    positional: 0, unimplemented: []
}

impl Definition for CustomGradient {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let Self {
            rule: Subgraph(rule),
            results,
        } = self.clone();
        Ok(Box::new(move |call| {
            let (outputs, rest) = call.inputs.split_at(results);
            let context = Context {
                losses: None,
                ..call.context
            };
            let gradients = |upstream: &[Tensor]| rule.run(&[upstream, rest].concat(), context);
            control::with_gradient(
                call.inputs[0].engine(),
                &rest[..rule.outputs],
                outputs,
                Box::new(gradients),
            )
        }))
    }
}

impl Stock for CustomGradient {
    fn takes(&self) -> Takes {
        let count = self.rule.0.program.inputs;
        Takes::Inputs(
            count
                .max(self.results.saturating_add(self.rule.0.outputs))
                .max(1)..=count,
        )
    }

    fn consumes_mask(&self) -> bool {
        true
    }

    fn parts(&self) -> Vec<Layer> {
        self.rule.layers()
    }

    fn variables(&self) -> Vec<Variable> {
        self.rule.0.variables()
    }
}
