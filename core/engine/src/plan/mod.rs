//! Plans: a function of tensors recorded once, scheduled, fused, laid out in one arena, and
//! replayed.

mod assembly;
mod fuse;
mod group;
mod layout;
mod occupancy;
mod precision;
mod recompute;
mod rematerialize;
mod schedule;
#[cfg(test)]
mod tests;

use alloc::{boxed::Box, rc::Rc, vec::Vec};
use core::{fmt, ops::Range};

use assembly::Assembly;
use recompute::Saved;

use crate::{
    backend::{Address, Grouping, Kernel, Replay},
    collect::TryVec,
    device::{Buffer, Label, Observation, with_flag},
    error::Result,
    program::{Program, Value},
    shape::{Sizes, Spec, TensorType},
    tensor::{
        Engine, EngineExt, Tensor, Variable,
        record::{
            program::Guard,
            recording::{Purpose, record_for},
        },
    },
};

/// A function of tensors, prepared for fixed shapes so that it runs fused and without allocating.
///
/// Recording allocates no tensor, and [`workspace_bytes`](Self::workspace_bytes) is all the
/// temporary memory that a run needs. Variables that the function assigns are assigned by each run.
///
/// ```
/// # use nnscript_engine::{Plan, Workspace, prelude::*};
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
    pub(crate) constants: Vec<Tensor>,
    /// Each with whether a run changes it.
    pub(crate) variables: Vec<(Variable, bool)>,
    /// The states of the random draws that take the engine's next seeds before each run.
    seeded: Vec<Variable>,
    guards: Vec<Rc<Guard>>,
    replay: Option<Box<dyn Replay>>,
    steps: Vec<PlannedKernel>,
    /// The operands of every step, and their addresses during a run.
    places: Vec<Place>,
    addresses: Vec<Address>,
    /// Whether those were all found at one time, and the first operand in the arena and in each other buffer.
    are_addresses_whole: bool,
    one_of_each_buffer: Vec<usize>,
    outputs: Vec<(usize, Spec)>,
    workspace_bytes: usize,
    live_bytes: usize,
    /// Whether it makes some activations twice, to save memory.
    pub(crate) recomputes: bool,
}

/// How a plan may depart from what was recorded, to save memory.
#[derive(Clone, Copy, Default)]
pub struct PlanOptions {
    /// Activations inside named scopes are kept in `bfloat16`.
    pub mixed_precision: bool,
    /// Activations are recomputed as far as it takes, and can, to bring the workspace down to this.
    pub most_bytes: Option<usize>,
}

struct PlannedKernel {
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
    /// Records `function`, which is called once, on tensors that have the given shapes but no
    /// values.
    pub fn record(
        engine: &Engine,
        inputs: &[Spec],
        function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        Self::new(
            engine,
            record_fixed(engine, inputs, function)?,
            PlanOptions::default(),
        )
    }

    /// The plan of a program that has no open size.
    pub(crate) fn new(engine: &Engine, mut program: Program, options: PlanOptions) -> Result<Self> {
        precision::read_bfloat16_weights_in_place(&mut program);
        let order = schedule::schedule(&program);
        let order = rematerialize::rematerialize(&mut program, order);
        let mut launches = fuse::fuse(&program, &order);
        if options.mixed_precision {
            precision::use_bfloat16(&mut program, &order, &mut launches);
        }
        let grouping = group::group(engine, &program, &launches);
        let has_groups = !grouping.groups.is_empty();
        let mut plan = Assembly::new(engine, &program, &launches, grouping)?.finish()?;
        if let Some(most) = options
            .most_bytes
            .filter(|&most| plan.workspace_bytes > most)
        {
            let alone = |program: &Program, launches: &[_]| {
                Assembly::new(engine, program, launches, Grouping::none(launches.len()))
            };
            // A group keeps its operands longer, and is the first thing to do without.
            let ungrouped = has_groups.then(|| alone(&program, &launches));
            let saved = Saved::new(&program, &launches);
            let recomputing = saved.choices().map(|count| {
                let launches = saved.recompute(&mut program, count);
                alone(&program, &launches)
            });
            plan = plan.or_smaller(most, ungrouped.into_iter().chain(recomputing))?;
        }
        engine.device().tell(Observation::Planned {
            arena_bytes: plan.workspace_bytes,
            live_bytes: plan.live_bytes,
        });
        Ok(plan)
    }

    /// The first of `others` whose workspace is at most `most`, or failing that the smallest plan.
    fn or_smaller(
        mut self,
        most: usize,
        others: impl Iterator<Item = Result<Assembly>>,
    ) -> Result<Self> {
        let smaller = |a: Self, b: Self| {
            if b.workspace_bytes < a.workspace_bytes {
                b
            } else {
                a
            }
        };
        // Laying out is slow, so it waits for one that could fit.
        let mut leanest: Option<Assembly> = None;
        for other in others {
            let other = other?;
            if other.live_bytes() > most {
                leanest = leanest
                    .into_iter()
                    .chain([other])
                    .min_by_key(Assembly::live_bytes);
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
    pub fn run<'a>(
        &'a mut self,
        workspace: &'a mut Workspace,
        inputs: &[Tensor],
    ) -> Result<Outputs<'a>> {
        self.check(workspace, inputs)?;
        self.guards.iter().try_for_each(|guard| guard())?;
        let is_ready =
            |(variable, changes): &(Variable, bool)| variable.ready_address(*changes).is_some();
        if !self.variables.iter().all(is_ready) {
            self.make_variables()?;
        }
        for state in &self.seeded {
            self.engine.seed_state(state)?;
        }
        // A transpose that has waited is computed now, before any address is taken.
        inputs
            .iter()
            .try_for_each(|input| input.buffer().map(drop))?;
        let arena = workspace.buffer.address();
        self.find_addresses(inputs, arena)?;
        let device = self.engine.device();
        let steps = &self.steps;
        let addresses = &self.addresses;
        let kernels = || {
            steps.iter().try_for_each(|step| {
                let inputs = &addresses[step.inputs.clone()];
                let outputs = &addresses[step.outputs.clone()];
                // SAFETY: the inputs were checked against the recording, the arena is large enough,
                // its layout keeps live values apart, and no tensor shares a variable that is
                // written.
                let run = || unsafe {
                    step.kernel
                        .run(inputs, outputs, arena.wrapping_add(step.scratch))
                };
                device.timed(step.label.as_deref(), run)
            })
        };
        device.while_busy(|| match &mut self.replay {
            // SAFETY: the steps never change, and their memory is all in `addresses` and the arena.
            Some(replay) => unsafe { replay.run(addresses, arena, &kernels) },
            None => kernels(),
        })?;
        Ok(Outputs {
            plan: self,
            arena: &workspace.buffer,
        })
    }

    /// Brings `addresses` up to date. From one step of a fit to the next nothing moves, which a few of them show.
    fn find_addresses(&mut self, inputs: &[Tensor], arena: Address) -> Result<()> {
        let address_of = |place: Place| -> Result<Address> {
            Ok(match place {
                Place::Input(index) => inputs[index].buffer()?.address(),
                Place::Constant(index) => self.constants[index].buffer()?.address(),
                Place::Variable(index) => {
                    let (variable, _) = &self.variables[index];
                    match variable.ready_address(false) {
                        Some(address) => address,
                        None => variable.buffer()?.address(),
                    }
                }
                Place::Arena(offset) => arena.wrapping_add(offset),
            })
        };
        let is_current = |&operand: &usize| {
            address_of(self.places[operand]).is_ok_and(|now| now == self.addresses[operand])
        };
        if self.are_addresses_whole && self.one_of_each_buffer.iter().all(is_current) {
            return Ok(());
        }
        self.are_addresses_whole = false;
        for (address, &place) in self.addresses.iter_mut().zip(&self.places) {
            let now = address_of(place)?;
            // A store would take the cache line from every worker's cache.
            if *address != now {
                *address = now;
            }
        }
        self.are_addresses_whole = true;
        Ok(())
    }

    /// Runs a plan that has no constant and no variable, from inside another kernel. Gives the
    /// addresses of its outputs.
    ///
    /// # Safety
    /// `inputs` must hold tensors of the recorded types, and `arena` must be aligned, have
    /// [`workspace_bytes`](Self::workspace_bytes) and overlap none of them.
    pub(crate) unsafe fn run_nested(
        &mut self,
        inputs: &[Address],
        arena: Address,
    ) -> Result<impl Iterator<Item = Address>> {
        for (address, &place) in self.addresses.iter_mut().zip(&self.places) {
            *address = match place {
                Place::Input(index) => inputs[index],
                Place::Arena(offset) => arena.wrapping_add(offset),
                Place::Constant(_) | Place::Variable(_) => unreachable!("a body has only inputs"),
            };
        }
        for step in &self.steps {
            let inputs = &self.addresses[step.inputs.clone()];
            let outputs = &self.addresses[step.outputs.clone()];
            // SAFETY: the caller vouches for the inputs and the arena, whose layout keeps live
            // values apart.
            unsafe {
                step.kernel
                    .run(inputs, outputs, arena.wrapping_add(step.scratch))
            }?;
        }
        Ok(self
            .outputs
            .iter()
            .map(move |&(offset, _)| arena.wrapping_add(offset)))
    }

    /// Gives every variable memory on the device, and those that change memory of their own.
    pub(crate) fn make_variables(&self) -> Result<()> {
        let make = || {
            // A deferred variable runs the host's code, which may come to share another variable's
            // memory. So all are made before any is given memory of its own.
            for (variable, _) in &self.variables {
                variable.buffer()?;
            }
            for (variable, changes) in &self.variables {
                let buffer = if *changes {
                    variable.buffer_to_change()?
                } else {
                    variable.buffer()?
                };
                buffer.keep_on_device(format_args!("a variable of {}", variable.spec()))?;
            }
            Ok(())
        };
        with_flag(&self.engine.device().must_be_resident, true, make)
    }

    fn check(&self, workspace: &Workspace, inputs: &[Tensor]) -> Result<()> {
        self.engine.device().check_idle()?;
        self.engine.check_interrupt()?;
        ensure!(
            !self.engine.is_recording(),
            Argument,
            "a plan cannot run while another is being recorded"
        );
        if self.variables.iter().any(|&(_, changes)| changes) {
            self.engine.check_may_assign()?;
        }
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
        inputs
            .iter()
            .try_for_each(|input| self.engine.check_owns(input.engine()))
    }
}

/// Records `function` for inputs that have no open size, and refuses any that it brings in itself.
pub(crate) fn record_fixed(
    engine: &Engine,
    inputs: &[Spec],
    function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Program> {
    check_fixed(record_for(
        Purpose::Plan,
        engine,
        &fixed_types(inputs)?,
        function,
    )?)
}

fn fixed_types(specs: &[Spec]) -> Result<Vec<TensorType>> {
    specs
        .iter()
        .map(|spec| Spec::new(spec.shape, spec.dtype).map(TensorType::fixed))
        .try_vec()
}

fn check_fixed(mut program: Program) -> Result<Program> {
    // Open sizes are only checked when they are filled in. Views leave no node, so one that passed
    // through an open size shows as a value that is read or assigned with another number of
    // elements.
    let has = |value: usize, sizes: &Sizes| {
        let own = &program.values[value].ty.sizes;
        own.is_fixed() && sizes.is_fixed() && own.shape().size() == sizes.shape().size()
    };
    let mut uses = program
        .nodes
        .iter()
        .flat_map(|node| &node.inputs)
        .chain(&program.outputs);
    let fills_variable = |(index, value): (usize, &Value)| {
        value
            .assigned_to
            .is_none_or(|variable| has(index, &Sizes::fixed(program.variables[variable].shape())))
    };
    let is_fixed = uses.all(|used| has(used.value, &used.sizes))
        && program.values.iter().enumerate().all(fills_variable);
    ensure!(
        is_fixed && !program.nodes.iter_mut().any(|node| node.op.has_open_sizes()),
        Shape,
        "a plan cannot have an open size";
        "take sizes from the plan's own inputs"
    );
    Ok(program)
}

/// What a plan of `program` would ask of the back end.
#[cfg(any(feature = "testing", test))]
pub(crate) fn work_of(program: &Program) -> Vec<crate::backend::Work> {
    let launches = fuse::fuse(program, &schedule::schedule(program));
    launches.into_iter().map(|launch| launch.work).collect()
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Plan({} steps, {} bytes of workspace)",
            self.steps.len(),
            self.workspace_bytes
        )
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
        Ok(Self {
            engine: engine.clone(),
            buffer: engine.device().allocate_workspace(bytes)?,
        })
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
        self.plan.engine.finish()?;
        let buffer = self.plan.engine.device().allocate(spec)?;
        buffer.copy_from(0, self.arena, offset, spec.bytes())?;
        Ok(Tensor::of_buffer(&self.plan.engine, spec, buffer))
    }

    /// Copies one output into the rows of `target` that start at `first_row`.
    pub(crate) fn write_rows(
        &self,
        index: usize,
        target: &Variable,
        first_row: usize,
    ) -> Result<()> {
        let (offset, spec) = self.locate(index)?;
        let whole = target.spec();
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
            self.plan.engine.finish()?;
        }
        target
            .buffer_to_change()?
            .copy_from(start, self.arena, offset, spec.bytes())
    }

    fn locate(&self, index: usize) -> Result<(usize, Spec)> {
        let outputs = &self.plan.outputs;
        outputs.get(index).copied().ok_or_else(|| {
            error!(
                Argument,
                "the plan has {} outputs, so none numbered {index}",
                outputs.len()
            )
        })
    }
}

impl fmt::Debug for Outputs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.plan.output_specs()).finish()
    }
}
