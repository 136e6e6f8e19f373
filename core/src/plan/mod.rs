//! Plans: a function of tensors recorded once, scheduled, fused, laid out in one arena, and replayed.

mod fuse;
mod layout;
mod record;
mod schedule;
#[cfg(test)]
mod tests;

use alloc::{boxed::Box, rc::Rc, vec, vec::Vec};
use core::{fmt, ops::Range};

use fuse::Launch;
use layout::Lifetime;
pub(crate) use record::Recording;
use record::{Program, Source};
#[cfg(feature = "nn")]
pub(crate) use record::{Source as ValueSource, Use};

use crate::{
    Engine, Result, Spec, Tensor, Variable,
    backend::{Address, Kernel, Replay, Work},
    engine::{Buffer, with_slot},
    op::Elementwise,
    tensor::Storage,
};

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
}

struct Step {
    kernel: Box<dyn Kernel>,
    inputs: Range<usize>,
    outputs: Range<usize>,
    scratch: usize,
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
        let program = Recording::of(engine, inputs, function)?;
        let launches = fuse::fuse(&program, &schedule::schedule(&program));
        Ok(Assembly::new(engine, &program, &launches).finish(program, launches, inputs))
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
    /// output taken, and the runs in between do nothing.
    pub fn run<'a>(&'a mut self, workspace: &'a mut Workspace, inputs: &[Tensor]) -> Result<Outputs<'a>> {
        self.check(workspace, inputs)?;
        with_slot(&self.engine.0.resident, Some(()), || self.make_variables()).0?;
        let arena = workspace.buffer.address();
        for (address, &place) in self.addresses.iter_mut().zip(&self.places) {
            *address = match place {
                Place::Input(index) => inputs[index].buffer()?.address(),
                Place::Constant(index) => self.constants[index].buffer()?.address(),
                Place::Variable(index) => self.variables[index].0.buffer()?.address(),
                Place::Arena(offset) => arena.wrapping_add(offset),
            };
        }
        let (steps, addresses) = (&self.steps, &self.addresses);
        let kernels = || {
            steps.iter().try_for_each(|Step { kernel, inputs, outputs, scratch }| {
                let (inputs, outputs) = (&addresses[inputs.clone()], &addresses[outputs.clone()]);
                // SAFETY: the inputs were checked against the recording, the arena is large enough, its
                // layout keeps live values apart, and no tensor shares a variable that is written.
                unsafe { kernel.run(inputs, outputs, arena.wrapping_add(*scratch)) }
            })
        };
        match &mut self.replay {
            // SAFETY: the steps never change, and their memory is all in `addresses` and the arena.
            Some(replay) => unsafe { replay.run(addresses, arena, &kernels) },
            None => kernels(),
        }?;
        Ok(Outputs { plan: self, arena: &workspace.buffer })
    }

    /// Gives every variable memory on the device, and those that change memory of their own.
    fn make_variables(&self) -> Result<()> {
        self.variables.iter().try_for_each(|(variable, changes)| {
            if *changes { variable.buffer_to_change() } else { variable.buffer() }?
                .keep_on_device(format_args!("a variable of {}", variable.spec()))
        })
    }

    fn check(&self, workspace: &Workspace, inputs: &[Tensor]) -> Result<()> {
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

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} steps, {} bytes of workspace)", self.steps.len(), self.workspace_bytes)
    }
}

/// A plan under construction: where each value lives, and for how long.
struct Assembly {
    plan: Plan,
    homes: Vec<Option<Place>>,
    lifetimes: Vec<Lifetime>,
    /// The last launch that reads each variable's old value, and that value.
    last_read: Vec<Option<(usize, usize)>>,
}

impl Assembly {
    fn new(engine: &Engine, program: &Program, launches: &[Launch]) -> Self {
        let home = |value: &record::Value| match value.source {
            Source::Input(index) => Some(Place::Input(index)),
            Source::Constant(index) => Some(Place::Constant(index)),
            Source::Variable(index) => Some(Place::Variable(index)),
            Source::Node(_) => None,
        };
        let mut last_read = vec![None; program.variables.len()];
        for (index, launch) in launches.iter().enumerate() {
            for &value in &launch.inputs {
                if let Source::Variable(variable) = program.values[value].source {
                    last_read[variable] = Some((index, value));
                }
            }
        }
        let variables = program.variables.iter().map(|used| (used.variable.clone(), used.is_assigned()));
        let plan = Plan {
            engine: engine.clone(),
            inputs: Vec::new(),
            constants: Vec::new(),
            variables: variables.collect(),
            replay: engine.0.backend.replay(),
            steps: Vec::with_capacity(launches.len()),
            places: Vec::new(),
            addresses: Vec::new(),
            outputs: Vec::new(),
            workspace_bytes: 0,
        };
        Self { plan, homes: program.values.iter().map(home).collect(), lifetimes: Vec::new(), last_read }
    }

    fn finish(mut self, program: Program, launches: Vec<Launch>, inputs: &[Spec]) -> Plan {
        let mut copied_back = Vec::new();
        for (index, mut launch) in launches.into_iter().enumerate() {
            for output in 0..launch.outputs.len() {
                let (value, spec) = (launch.outputs[output], program.values[launch.outputs[output]].spec);
                let target = program.values[value].assigned_to;
                let in_place = target.filter(|&variable| self.claim(variable, index, &mut launch, output));
                copied_back.extend(target.filter(|_| in_place.is_none()).map(|variable| (value, variable)));
                self.homes[value] =
                    Some(in_place.map_or_else(|| Place::Arena(self.reserve(spec.bytes())), Place::Variable));
            }
            let is_empty = launch.outputs.iter().all(|&value| program.values[value].spec.bytes() == 0);
            if !is_empty {
                self.add_step(&launch);
            }
        }
        for (value, variable) in copied_back {
            let spec = program.values[value].spec;
            let work = Work::single(&Elementwise::cast(spec.dtype).into(), &[spec], &[spec]);
            self.homes.push(Some(Place::Variable(variable)));
            self.add_step(&Launch { work, inputs: vec![value], outputs: vec![self.homes.len() - 1] });
        }
        for output in &program.outputs {
            if let Place::Arena(lifetime) = self.touch(output.value) {
                self.plan.outputs.push((lifetime, program.spec(output)));
            }
        }

        let (offsets, workspace_bytes) = layout::lay_out(&self.lifetimes);
        let mut plan =
            Plan { inputs: inputs.into(), constants: program.constants, workspace_bytes, ..self.plan };
        plan.addresses = vec![Address::default(); plan.places.len()];
        let in_arena = plan
            .places
            .iter_mut()
            .filter_map(|place| if let Place::Arena(at) = place { Some(at) } else { None });
        let (scratch, outputs) =
            (plan.steps.iter_mut().map(|step| &mut step.scratch), plan.outputs.iter_mut());
        in_arena.chain(scratch).chain(outputs.map(|(at, _)| at)).for_each(|at| *at = offsets[*at]);
        plan
    }

    /// Whether launch `index` may write an output straight into `variable`. If the launch also
    /// reads the old value, its formula is told so.
    fn claim(&self, variable: usize, index: usize, launch: &mut Launch, output: usize) -> bool {
        let Some((reader, old)) = self.last_read[variable].filter(|&(reader, _)| reader >= index) else {
            return true;
        };
        if reader > index || !launch.reads_in_step(old) {
            return false;
        }
        if let Work::Formula(formula) | Work::Fused(_, formula) = &mut launch.work {
            let loads = &launch.inputs[launch.inputs.len() - formula.inputs.len()..];
            formula.outputs[output].overwrites = loads.iter().position(|&value| value == old);
        }
        true
    }

    /// Room in the arena from the next step on.
    fn reserve(&mut self, bytes: usize) -> usize {
        let now = self.plan.steps.len();
        self.lifetimes.push(Lifetime { bytes, first: now, last: now });
        self.lifetimes.len() - 1
    }

    /// Where `value` lives, which it now does until the next step at least.
    fn touch(&mut self, value: usize) -> Place {
        let place = self.homes[value].expect("the schedule writes every value before it is read");
        if let Place::Arena(lifetime) = place {
            self.lifetimes[lifetime].last = self.plan.steps.len();
        }
        place
    }

    fn add_step(&mut self, launch: &Launch) {
        let [inputs, outputs] = [&launch.inputs, &launch.outputs].map(|values| {
            let first = self.plan.places.len();
            for &value in values {
                let place = self.touch(value);
                self.plan.places.push(place);
            }
            first..self.plan.places.len()
        });
        let kernel = self.plan.engine.0.backend.prepare(&launch.work);
        let scratch = self.reserve(kernel.scratch_bytes());
        self.plan.steps.push(Step { kernel, inputs, outputs, scratch });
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
    pub fn write_rows(&self, index: usize, target: &Variable, first_row: usize) -> Result<()> {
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
