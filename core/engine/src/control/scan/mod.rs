//! A loop over the steps of some sequences, whose body is recorded and planned once.
//!
//! ```text
//!            x[0]       x[1]
//!             |          |
//!   carry -> cell ----> cell ----> .. -> carry
//!             |          |
//!            y[0]       y[1]
//! ```

mod kernel;
mod operation;

use alloc::{rc::Rc, vec::Vec};

use operation::Scan;

use super::{Body, is_never_planned, refuse_symbols, types_of};
use crate::{
    collect::TryVec,
    error::Result,
    op::Subprogram,
    shape::Size,
    tensor::{
        Engine, EngineExt, Tensor, apply,
        record::recording::{Purpose, record_for},
    },
};

/// The most steps that are written out for an exporter.
const MOST_UNROLLED_STEPS: i64 = 10_000;

/// What a cell gives for one step, or a scan for all of them.
#[derive(Clone, Debug, Default)]
pub struct Scanned {
    /// What is carried on, in the shapes and types that it came in.
    pub carry: Vec<Tensor>,
    /// The outputs of the step, or those of all steps stacked.
    pub outputs: Vec<Tensor>,
}

impl Scanned {
    /// Checks that it can follow `carry`, and be stacked along `axis`.
    pub fn check_after(&self, carry: &[Tensor], axis: usize) -> Result<()> {
        let is_alike = |(old, new): (&Tensor, &Tensor)| {
            old.dtype() == new.dtype() && old.sizes().may_equal(new.sizes())
        };
        let specs = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(Tensor::spec));
        ensure!(
            carry.len() == self.carry.len() && carry.iter().zip(&self.carry).all(is_alike),
            Shape,
            "a scan's carry must keep its shapes and types, but {:?} became {:?}",
            specs(carry),
            specs(&self.carry);
            "start it in the shape that it will have, as zeros([x.len(), units])"
        );
        ensure!(
            carry.len() + self.outputs.len() > 0,
            Argument,
            "a scan needs a carry or an output"
        );
        ensure!(
            self.outputs.iter().all(|output| output.rank() >= axis),
            Shape,
            "outputs of {:?} cannot be stacked along axis {axis}",
            specs(&self.outputs)
        );
        Ok(())
    }
}

/// One step of a scan, from the carry and that step of each sequence.
pub type Cell<'a> = &'a dyn Fn(&[Tensor], &[Tensor]) -> Result<Scanned>;

/// How a scan goes through its sequences.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ScanOptions {
    /// The axis of the sequences, and of the outputs, that counts the steps.
    pub axis: usize,
    /// Whether it goes from the last step to the first. The outputs keep the sequences' order.
    pub reverse: bool,
    /// The number of steps, which is needed if there is no sequence.
    pub length: Option<usize>,
}

impl ScanOptions {
    /// Forwards along `axis`.
    pub fn along(axis: usize) -> Self {
        Self {
            axis,
            ..Self::default()
        }
    }
    /// The number of steps, which all the sequences must have.
    pub fn steps(&self, sequences: &[Tensor]) -> Result<Size> {
        let mut steps = self.length.map(Size::from);
        for sequence in sequences {
            let own = sequence.size_of(self.axis as isize)?;
            let steps = steps.get_or_insert(own.clone());
            ensure!(
                steps.may_equal(&own),
                Shape,
                "a scan of {steps} steps was given a sequence of shape {}",
                sequence.shape()
            );
        }
        let steps = steps.ok_or_else(|| error!(Argument, "a scan needs a sequence or a length"))?;
        ensure!(
            steps.fixed() != Some(0),
            Shape,
            "a scan needs at least one step"
        );
        Ok(steps)
    }
}

/// Runs `cell` over the steps of `sequences`, starting from `carry`.
pub fn scan(
    engine: &Engine,
    carry: &[Tensor],
    sequences: &[Tensor],
    options: ScanOptions,
    cell: Cell,
) -> Result<Scanned> {
    refuse_symbols(engine, "scan", &[carry, sequences].concat())?;
    let steps = options.steps(sequences)?;
    let axis = options.axis;
    let checked = |carry: &[Tensor], step: &[Tensor]| {
        let next = cell(carry, step)?;
        next.check_after(carry, axis).map(|()| next)
    };
    if is_never_planned(engine) {
        return unrolled(engine, carry, sequences, options, &checked);
    }

    let Some(steps) = steps.fixed() else {
        bail!(Shape, "a plan cannot have an open size")
    };

    let sequences = sequences
        .iter()
        .map(|it| move_axis(it, axis, 0))
        .try_vec()?;
    let mut scanned = time_major(
        engine,
        carry,
        &sequences,
        steps as usize,
        options.reverse,
        &checked,
    )?;
    scanned.outputs = scanned
        .outputs
        .iter()
        .map(|it| move_axis(it, 0, axis))
        .try_vec()?;
    Ok(scanned)
}

fn move_axis(tensor: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    if from == to {
        return Ok(tensor.clone());
    }
    let mut order = tensor.axes();
    let axis = order.remove(from);
    order.insert(to, axis);
    tensor.permute(order)
}

/// The loop written out. For its types, one step stands for all.
fn unrolled(
    engine: &Engine,
    carry: &[Tensor],
    sequences: &[Tensor],
    options: ScanOptions,
    cell: Cell,
) -> Result<Scanned> {
    let axis = options.axis;
    let steps = options.steps(sequences)?;
    let step_at = |time: i64| {
        sequences
            .iter()
            .map(|it| it.index(axis as isize, time as isize))
            .try_vec()
    };
    if engine.is_inferring_types() {
        let Scanned { carry, outputs } = cell(carry, &step_at(0)?)?;
        let stacked =
            |it: &Tensor| engine.zeros(it.sizes().splice(axis..axis, [&steps])?, it.dtype());
        return Ok(Scanned {
            carry,
            outputs: outputs.iter().map(stacked).try_vec()?,
        });
    }

    let Some(steps @ ..=MOST_UNROLLED_STEPS) = steps.fixed() else {
        bail!(
            Argument,
            "a scan, or a recurrent layer with these options, is unrolled, which depends on a size \
             that is left open or is above {MOST_UNROLLED_STEPS}";
            "give the Input fixed sizes"
        );
    };
    let mut carry = carry.to_vec();
    let mut by_step = Vec::new();
    for time in 0..steps {
        let next = cell(
            &carry,
            &step_at(if options.reverse {
                steps - 1 - time
            } else {
                time
            })?,
        )?;
        carry = next.carry;
        by_step.push(next.outputs);
    }
    if options.reverse {
        by_step.reverse();
    }
    let stacked = |output: usize| {
        Tensor::stack(
            &Vec::from_iter(by_step.iter().map(|step| step[output].clone())),
            axis as isize,
        )
    };
    Ok(Scanned {
        carry,
        outputs: (0..by_step[0].len()).map(stacked).try_vec()?,
    })
}

/// A scan along the first axis.
fn time_major(
    engine: &Engine,
    carry: &[Tensor],
    sequences: &[Tensor],
    steps: usize,
    reverse: bool,
    cell: Cell,
) -> Result<Scanned> {
    // What the cell takes: the carry, and one step of each sequence.
    let mut types = types_of(carry);
    for sequence in sequences {
        types.push(sequence.ty().with_sizes(sequence.sizes().without(0..1)?));
    }
    let body = Body::record(engine, &types, |inputs| {
        let (carry, step) = inputs.split_at(carry.len());
        let next = cell(carry, step)?;
        Ok([next.carry, next.outputs].concat())
    })?;

    // A variable that the cell assigns, such as a random stream's state, is carried too.
    let own = carry.len();
    let carries = own + body.assigned.len();
    let outputs = body.program.outputs.len() - carries;
    let mut operands = carry.to_vec();
    operands.extend(
        body.assigned
            .iter()
            .map(|&(_, place)| body.captured[place].clone()),
    );
    let step_types = [
        &types_of(&operands)[..],
        &types[own..],
        &types_of(&body.captured),
    ]
    .concat();
    operands.extend_from_slice(sequences);
    operands.extend_from_slice(&body.captured);

    let keeps_starts = engine
        .0
        .tape
        .borrow()
        .as_ref()
        .is_some_and(|tape| operands.iter().any(|it| tape.tracks(it)));
    let program = record_for(Purpose::Body, engine, &step_types, |inputs| {
        let (starts, rest) = inputs.split_at(carries);
        let mut inputs = [&starts[..own], rest].concat();
        for (&(_, place), value) in body.assigned.iter().zip(&starts[own..]) {
            inputs[types.len() + place] = value.clone();
        }
        let results = body.program.replay(engine, [&inputs, &[], &[]])?;
        let (stacked, assigned) = results[own..].split_at(outputs);
        Ok([
            &results[..own],
            assigned,
            stacked,
            if keeps_starts { starts } else { &[] },
        ]
        .concat())
    })?;

    let output_type = |(index, used)| {
        let ty = program.type_of(used);
        if index < carries {
            Ok(ty)
        } else {
            Ok(ty.with_sizes(ty.sizes.splice(0..0, [steps])?))
        }
    };
    let op = Scan {
        types: [
            types_of(&operands),
            program
                .outputs
                .iter()
                .enumerate()
                .map(output_type)
                .try_vec()?,
        ],
        program,
        carries,
        sequences: sequences.len(),
        steps,
        reverse,
        keeps_starts,
    };
    let results = apply(engine, Subprogram(Rc::new(op)), &Vec::from_iter(&operands))?;
    for ((variable, _), value) in body.assigned.iter().zip(&results[own..]) {
        variable.assign(value)?;
    }
    Ok(Scanned {
        carry: results[..own].to_vec(),
        outputs: results[carries..carries + outputs].to_vec(),
    })
}
