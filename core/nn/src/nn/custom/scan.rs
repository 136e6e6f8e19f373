//! A scan as part of a model: a layer that holds its cell's program.

use alloc::{boxed::Box, vec::Vec};
use core::cell::RefCell;

use super::{Subgraph, stand_in};
use crate::{
    Engine, Result, Tensor, Variable,
    control::{self, ScanOptions, Scanned},
    ext::EngineExt,
    nn::{
        Builder, Context, Definition, Forward, Layer,
        layer::definition::{Stock, Takes},
    },
    program,
};

/// Runs `cell(carry, step)` over the steps of `sequences`, starting from `carry`.
///
/// The cell is called once and recorded, so a loop of any length is planned once, and only its
/// carries are kept for the backward pass. It may use weights, layers and any tensor from around
/// it.
///
/// ```
/// # use nnscript_nn::{prelude::*, nn::{ScanOptions, Scanned, scan}};
/// let engine = Engine::cpu();
/// let x = engine.tensor([3], &[1.0, 2.0, 3.0])?;
/// let sums = scan(&engine, &[engine.scalar(0.0)?], &[x], ScanOptions::default(), |total, x| {
///     let total = vec![total[0].add(&x[0])?];
///     Ok(Scanned { carry: total.clone(), outputs: total })
/// })?;
/// assert_eq!(sums.outputs[0].to_vec::<f32>()?, [1.0, 3.0, 6.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn scan(
    engine: &Engine,
    carry: &[Tensor],
    sequences: &[Tensor],
    options: ScanOptions,
    cell: impl Fn(&[Tensor], &[Tensor]) -> Result<Scanned>,
) -> Result<Scanned> {
    let mut operands = [carry, sequences].concat();
    if !program::is_building(&operands) {
        return control::scan(engine, carry, sequences, options, &cell);
    }
    options.steps(sequences)?;

    let since = engine.new_id();
    let axis = options.axis;
    let mut inputs = Vec::from_iter(
        carry
            .iter()
            .map(|it| stand_in(engine, it.sizes().clone(), it)),
    );
    for sequence in sequences {
        inputs.push(stand_in(
            engine,
            sequence.sizes().without(axis..axis + 1)?,
            sequence,
        ));
    }
    let (next, traced) = program::trace_function(engine, true, || {
        cell(&inputs[..carry.len()], &inputs[carry.len()..])
    });
    let next = next?;
    next.check_after(carry, axis)?;
    let results = [next.carry, next.outputs].concat();

    // The sequences themselves are inputs too, since the cell may have taken their lengths.
    inputs.extend(
        sequences
            .iter()
            .map(|it| stand_in(engine, it.sizes().clone(), it)),
    );
    let captured = program::captured(&[&results[..], &traced.assignments].concat(), since);
    inputs.extend_from_slice(&captured);
    operands.extend(captured);

    let layer = Scan {
        cell: Subgraph::new(inputs, &[], &results, &[], traced)?,
        carries: carry.len(),
        sequences: sequences.len(),
        axis,
        reverse: options.reverse,
        length: options.length,
    };
    let layer = Layer::of(layer);
    layer.note_made(engine);
    let mut last = layer.apply_all(&operands, Default::default())?;
    Ok(Scanned {
        outputs: last.split_off(carry.len()),
        carry: last,
    })
}

class! {
    /// Takes a carry, some sequences and what its cell has captured.
    pub(super) Scan: Layer (
        /// From the carry, a step of each sequence, the sequences and the rest, to the next carry
        /// and the outputs.
        cell: Subgraph,
        /// How many tensors the carry has.
        carries: usize,
        /// How many sequences there are.
        sequences: usize,
    ) {
        /// The axis that counts the steps.
        axis: usize = 0,
        /// Whether it starts at the last step.
        reverse: bool = false,
        /// The number of steps.
        length: Option<usize> = None,
    }
    positional: 0, unimplemented: []
}

impl Definition for Scan {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let Self {
            cell: Subgraph(cell),
            carries,
            sequences,
            ..
        } = self.clone();
        let mut options = ScanOptions::along(self.axis);
        options.reverse = self.reverse;
        options.length = self.length;
        ensure!(
            carries <= cell.outputs,
            File,
            "a scan's cell gives too few outputs"
        );

        Ok(Box::new(move |call| {
            let inputs = Vec::from_iter(call.inputs.iter().map(|it| it.with_mask(None)));
            let (carry, rest) = inputs.split_at(carries);
            // A step has the rows of a batch if its sequence does.
            let sharded = call
                .context
                .sharded
                .map(|it| [&it[..carries + sequences], &it[carries..]].concat());
            ensure!(
                options.axis > 0
                    || !sharded.as_ref().is_some_and(|it| it[carries..carries + sequences].contains(&true)),
                Argument,
                "the batch cannot be split among ranks, since the model scans across the samples";
                "scan along axis 1, or train on one rank"
            );
            let losses = RefCell::default();
            let context = Context {
                losses: Some(&losses),
                sharded: sharded.as_deref(),
                ..call.context
            };
            let scanned = control::scan(
                inputs[0].engine(),
                carry,
                &rest[..sequences],
                options,
                &|carry, step| {
                    let mut carry = cell.run(&[carry, step, rest].concat(), context)?;
                    Ok(Scanned {
                        outputs: carry.split_off(carries),
                        carry,
                    })
                },
            )?;
            ensure!(
                losses.borrow().is_empty(),
                Argument,
                "a layer in a scan's cell cannot use add_loss";
                "give the term as an output of the scan"
            );
            Ok([scanned.carry, scanned.outputs].concat())
        }))
    }
}

impl Stock for Scan {
    fn takes(&self) -> Takes {
        let count = self.cell.0.program.inputs.saturating_sub(self.sequences);
        Takes::Inputs(
            count
                .max(self.carries.saturating_add(self.sequences))
                .max(1)..=count,
        )
    }

    fn consumes_mask(&self) -> bool {
        true
    }

    fn parts(&self) -> Vec<Layer> {
        self.cell.layers()
    }

    fn variables(&self) -> Vec<Variable> {
        self.cell.0.variables()
    }
}
