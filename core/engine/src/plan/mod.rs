//! Plans: a function of tensors recorded once, scheduled, fused, laid out in one arena, and replayed.

mod assembly;
mod fuse;
mod layout;
mod narrow;
mod occupancy;
mod recompute;
mod record;
mod schedule;
#[cfg(test)]
pub(crate) mod tests;

use alloc::{boxed::Box, rc::Rc, vec::Vec};
use core::{fmt, ops::Range};

use assembly::Assembly;
use recompute::Saved;
pub(crate) use record::Recording;
#[cfg(feature = "nn")]
pub(crate) use record::{Source as ValueSource, Use};

use crate::{
    Engine, Result, Spec, Tensor, Variable,
    backend::{Address, Kernel, Replay},
    buffer::Buffer,
    engine::with_slot,
    observe::{Label, Observation},
    tensor::Storage,
};

/// Planning asks whether it has been interrupted once in this many operations.
const STEPS_BETWEEN_CHECKS: usize = 1024;

/// A function of tensors, prepared for fixed shapes so that it runs fused and without allocating.
///
/// Recording allocates no tensor, and [`workspace_bytes`](Self::workspace_bytes) is all the
/// temporary memory that a run needs. Variables that the function assigns are assigned by each run.
///
/// ```
/// # use nnscript_core::{Plan, Workspace, prelude::*};
/// let engine = Engine::cpu();
/// let inputs = [engine.tensor([3], &[1.0f32, 2.0, 3.0])?];
/// let total = Variable::new(&engine.scalar(0.0)?)?;
///
/// let mut plan = Plan::record(&engine, &[inputs[0].spec()], |inputs| {
///     total.assign(&total.value()?.add(inputs[0].square()?.sum()?)?)?;
///     Ok(vec![])
/// })?;
/// let mut workspace = Workspace::new(&engine, plan.workspace_bytes())?;
/// plan.run(&mut workspace, &inputs)?;
/// plan.run(&mut workspace, &inputs)?;
/// assert_eq!(total.value()?.item()?, 28.0);
/// # Ok::<(), Error>(())
/// ```
pub struct Plan {
    engine: Engine,
    inputs: Vec<Spec>,
    constants: Vec<Tensor>,
    /// Each with whether a run changes it.
    variables: Vec<(Variable, bool)>,
    replay: Option<Box<dyn Replay>>,
    steps: Vec<Step>,
    /// The operands of every step, and their addresses during a run.
    places: Vec<Place>,
    addresses: Vec<Address>,
    outputs: Vec<(usize, Spec)>,
    workspace_bytes: usize,
    live_bytes: usize,
}

/// How a plan may depart from what was recorded, to save memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Thrift {
    /// Layers keep their activations in `bfloat16`.
    pub is_mixed: bool,
    /// Activations are recomputed as far as it takes, and can, to bring the workspace down to this.
    pub most_bytes: Option<usize>,
}

struct Step {
    kernel: Box<dyn Kernel>,
    inputs: Range<usize>,
    outputs: Range<usize>,
    scratch: usize,
    /// Only while the engine is observed.
    label: Option<Box<Label>>,
}

#[derive(Clone, Copy)]
enum Place {
    Input(usize),
    Constant(usize),
    Variable(usize),
    /// The index of a lifetime until the layout is known, and then an offset.
    Arena(usize),
}

impl Plan {
    /// Records `function`, which is called once, on tensors that have the given shapes but no values.
    pub fn record(
        engine: &Engine,
        inputs: &[Spec],
        function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        Self::record_with(engine, inputs, Thrift::default(), function)
    }

    pub(crate) fn record_with(
        engine: &Engine,
        inputs: &[Spec],
        thrift: Thrift,
        function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        let mut program = Recording::of(engine, inputs, function)?;
        let mut launches = fuse::fuse(&program, &schedule::schedule(&program));
        if thrift.is_mixed {
            narrow::narrow(&mut program, &mut launches);
        }
        let mut plan = Assembly::new(engine, inputs, &program, &launches)?.finish()?;
        if let Some(most) = thrift.most_bytes.filter(|&most| plan.workspace_bytes > most) {
            let saved = Saved::new(&program, &launches);
            plan = plan.or_smaller(
                most,
                saved.choices().map(|count| {
                    let launches = saved.recompute(&mut program, count);
                    Assembly::new(engine, inputs, &program, &launches)
                }),
            )?;
        }
        engine.tell(Observation::Planned { arena_bytes: plan.workspace_bytes, live_bytes: plan.live_bytes });
        Ok(plan)
    }

    /// The first of `others` whose workspace is at most `most`, or failing that the smallest plan.
    fn or_smaller(mut self, most: usize, others: impl Iterator<Item = Result<Assembly>>) -> Result<Self> {
        let smaller = |a: Self, b: Self| if b.workspace_bytes < a.workspace_bytes { b } else { a };
        // Laying out is slow, so it waits for one that could fit.
        let mut leanest: Option<Assembly> = None;
        for other in others {
            let other = other?;
            if other.live_bytes() > most {
                leanest = leanest.into_iter().chain([other]).min_by_key(Assembly::live_bytes);
                continue;
            }
            self = smaller(self, other.finish()?);
            if self.workspace_bytes <= most {
                return Ok(self);
            }
        }
        match leanest {
            Some(leanest) => Ok(smaller(self, leanest.finish()?)),
            None => Ok(self),
        }
    }

    /// The size of the [`Workspace`] that a run needs.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The shapes and types of its outputs.
    pub fn output_specs(&self) -> impl Iterator<Item = Spec> {
        self.outputs.iter().map(|&(_, spec)| spec)
    }

    /// Runs on `inputs`, which must have the recorded shapes and types.
    ///
    /// A GPU is not waited for. There, a bad index is reported when a value is next read or an
    /// output taken, and the runs in between change no weight.
    pub fn run<'a>(&'a mut self, workspace: &'a mut Workspace, inputs: &[Tensor]) -> Result<Outputs<'a>> {
        self.check(workspace, inputs)?;
        self.make_variables()?;
        let arena = workspace.buffer.address();
        for (address, &place) in self.addresses.iter_mut().zip(&self.places) {
            let now = match place {
                Place::Input(index) => inputs[index].buffer()?.address(),
                Place::Constant(index) => self.constants[index].buffer()?.address(),
                Place::Variable(index) => self.variables[index].0.buffer()?.address(),
                Place::Arena(offset) => arena.wrapping_add(offset),
            };
            // A store would take the line from every worker's cache.
            if *address != now {
                *address = now;
            }
        }
        let (engine, steps, addresses) = (&self.engine, &self.steps, &self.addresses);
        let kernels = || {
            steps.iter().try_for_each(|Step { kernel, inputs, outputs, scratch, label }| {
                let (inputs, outputs) = (&addresses[inputs.clone()], &addresses[outputs.clone()]);
                // SAFETY: the inputs were checked against the recording, the arena is large enough, its
                // layout keeps live values apart, and no tensor shares a variable that is written.
                engine.timed(label.as_deref(), || unsafe {
                    kernel.run(inputs, outputs, arena.wrapping_add(*scratch))
                })
            })
        };
        engine.while_busy(|| match &mut self.replay {
            // SAFETY: the steps never change, and their memory is all in `addresses` and the arena.
            Some(replay) => unsafe { replay.run(addresses, arena, &kernels) },
            None => kernels(),
        })?;
        Ok(Outputs { plan: self, arena: &workspace.buffer })
    }

    /// Gives every variable memory on the device, and those that change memory of their own.
    pub(crate) fn make_variables(&self) -> Result<()> {
        let make = || {
            // A deferred variable runs the host's code, which may come to share another variable's memory.
            // So all are made before any is given memory of its own.
            for (variable, _) in &self.variables {
                variable.buffer()?;
            }
            for (variable, changes) in &self.variables {
                let buffer = if *changes { variable.buffer_to_change()? } else { variable.buffer()? };
                buffer.keep_on_device(format_args!("a variable of {}", variable.spec()))?;
            }
            Ok(())
        };
        with_slot(&self.engine.0.resident, Some(()), make).0
    }

    fn check(&self, workspace: &Workspace, inputs: &[Tensor]) -> Result<()> {
        self.engine.check_idle()?;
        self.engine.check_interrupt()?;
        ensure!(!self.engine.is_recording(), Argument, "a plan cannot run while another is being recorded");
        self.engine.check_owns(&workspace.engine)?;
        ensure!(
            workspace.bytes() >= self.workspace_bytes,
            Argument,
            "the plan needs a workspace of {} bytes, not {}",
            self.workspace_bytes,
            workspace.bytes()
        );
        let given = || inputs.iter().map(Tensor::spec);
        ensure!(
            given().eq(self.inputs.iter().copied()),
            Shape,
            "the plan was recorded for inputs {:?}, not {:?}",
            self.inputs,
            given().collect::<Vec<_>>()
        );
        inputs.iter().try_for_each(|input| self.engine.check_owns(input.engine()))
    }
}

#[cfg(feature = "nn")]
impl Plan {
    /// Each with whether a run changes it.
    pub(crate) fn variables(&self) -> &[(Variable, bool)] {
        &self.variables
    }

    pub(crate) fn constants(&self) -> &[Tensor] {
        &self.constants
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} steps, {} bytes of workspace)", self.steps.len(), self.workspace_bytes)
    }
}

/// The temporary memory that plans run in. One can serve many plans in turn.
pub struct Workspace {
    engine: Engine,
    buffer: Buffer,
}

impl Workspace {
    /// Allocates `bytes`, which count towards the engine's limit until this is dropped.
    pub fn new(engine: &Engine, bytes: usize) -> Result<Self> {
        Ok(Self { engine: engine.clone(), buffer: engine.allocate_workspace(bytes)? })
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.buffer.bytes
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Workspace({} bytes)", self.bytes())
    }
}

/// The results of one run of a [`Plan`], still in the workspace.
pub struct Outputs<'a> {
    plan: &'a Plan,
    arena: &'a Buffer,
}

impl Outputs<'_> {
    /// A copy of one output.
    pub fn get(&self, index: usize) -> Result<Tensor> {
        let (offset, spec) = self.locate(index)?;
        self.plan.engine.0.backend.finish()?;
        let buffer = self.plan.engine.allocate(spec)?;
        buffer.copy_from(0, self.arena, offset, spec.bytes())?;
        Ok(Tensor::new(&self.plan.engine, spec, Storage::Buffer(Rc::new(buffer))))
    }

    /// Copies one output into the rows of `target` that start at `first_row`.
    #[cfg(feature = "nn")]
    pub(crate) fn write_rows(&self, index: usize, target: &Variable, first_row: usize) -> Result<()> {
        let ((offset, spec), whole) = (self.locate(index)?, target.spec());
        self.plan.engine.check_owns(target.engine())?;
        let fits = match (spec.shape.split_first(), whole.shape.split_first()) {
            (Some((&rows, row)), Some((&all, whole_row))) => {
                row == whole_row && first_row.saturating_add(rows) <= all
            }
            _ => false,
        };
        ensure!(
            fits && spec.dtype == whole.dtype,
            Shape,
            "{spec} does not fit in {whole} from row {first_row}"
        );
        let start = first_row * (whole.bytes() / whole.shape[0].max(1));
        if first_row + spec.shape[0] == whole.shape[0] {
            // The target is about to be used, so a fault in any of the runs must be known by now.
            self.plan.engine.0.backend.finish()?;
        }
        target.buffer_to_change()?.copy_from(start, self.arena, offset, spec.bytes())
    }

    fn locate(&self, index: usize) -> Result<(usize, Spec)> {
        let outputs = &self.plan.outputs;
        outputs.get(index).copied().ok_or_else(|| {
            error!(Argument, "the plan has {} outputs, so none numbered {index}", outputs.len())
        })
    }
}

impl fmt::Debug for Outputs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.plan.output_specs()).finish()
    }
}
