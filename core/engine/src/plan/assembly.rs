//! From launches to a plan: where each value lives, and for how long.

use alloc::{borrow::Cow, boxed::Box, vec, vec::Vec};

use super::{
    Place, Plan, PlannedKernel,
    fuse::Launch,
    layout::{self, Lifetime},
};
use crate::{
    backend::{Address, OpCall, Work},
    device::{Label, Phase, Scope},
    error::Result,
    op::{Elementwise, Op},
    program::{Program, Source, Value},
    tensor::{Engine, EngineExt, record::recording::STEPS_BETWEEN_CHECKS},
};

/// A result of fewer elements gains nothing from taking an input's place.
const MIN_INHERITED_LEN: usize = 16;

/// A plan that lacks only its layout.
pub(super) struct Assembly {
    plan: Plan,
    homes: Vec<Option<Place>>,
    lifetimes: Vec<Lifetime>,
    /// The last launch that reads each variable's old value, and that value.
    last_read: Vec<Option<(usize, usize)>>,
    /// The last launch that reads each value, unless it is needed after them all.
    last_use: Vec<Option<usize>>,
}

impl Assembly {
    pub fn new(engine: &Engine, program: &Program, launches: &[Launch]) -> Result<Self> {
        let home = |value: &Value| match value.source {
            Source::Input(index) => Some(Place::Input(index)),
            Source::Constant(index) => Some(Place::Constant(index)),
            Source::Variable(index) => Some(Place::Variable(index)),
            Source::Node(_) => None,
        };
        let mut last_read = vec![None; program.variables.len()];
        let mut last_use = vec![None; program.values.len()];
        for (index, launch) in launches.iter().enumerate() {
            for &value in &launch.inputs {
                match program.values[value].source {
                    Source::Variable(variable) => last_read[variable] = Some((index, value)),
                    _ if program.values[value].assigned_to.is_some() => {}
                    _ => last_use[value] = Some(index),
                }
            }
        }
        for output in &program.outputs {
            last_use[output.value] = None;
        }
        let mut variables = Vec::from_iter(
            program
                .variables
                .iter()
                .map(|variable| (variable.clone(), false)),
        );
        for assigned in program.values.iter().filter_map(|value| value.assigned_to) {
            variables[assigned].1 = true;
        }
        let device = engine.device();
        let plan = Plan {
            engine: engine.clone(),
            inputs: program.values[..program.inputs]
                .iter()
                .map(|input| input.ty.spec())
                .collect(),
            constants: program.constants.clone(),
            variables,
            seeded: program.seeded.clone(),
            guards: program.guards.clone(),
            // An observer times the kernels one by one, a sum over ranks passes through the host,
            // and a subprogram copies between its kernels.
            replay: device.backend.replay().filter(|_| {
                let has_subprogram = program
                    .nodes
                    .iter()
                    .any(|node| matches!(node.op, Op::Subprogram(_)));
                !device.is_observed() && program.shard.is_none() && !has_subprogram
            }),
            steps: Vec::with_capacity(launches.len()),
            places: Vec::new(),
            addresses: Vec::new(),
            outputs: Vec::new(),
            workspace_bytes: 0,
            live_bytes: 0,
        };
        let homes = program.values.iter().map(home).collect();
        let mut assembly = Self {
            plan,
            homes,
            lifetimes: Vec::new(),
            last_read,
            last_use,
        };
        assembly.add_steps(program, launches)?;
        assembly.settle_shares();
        assembly.plan.live_bytes = layout::live_bytes(&assembly.lifetimes);
        Ok(assembly)
    }

    /// The least that its arena could be.
    pub fn live_bytes(&self) -> usize {
        self.plan.live_bytes
    }

    fn add_steps(&mut self, program: &Program, launches: &[Launch]) -> Result<()> {
        let mut copied_back = Vec::new();
        for (index, launch) in launches.iter().enumerate() {
            if (index + 1).is_multiple_of(STEPS_BETWEEN_CHECKS) {
                self.plan.engine.check_interrupt()?;
            }
            let mut launch = Cow::Borrowed(launch);
            for output in 0..launch.outputs.len() {
                let value = launch.outputs[output];
                let spec = program.values[value].ty.spec();
                let target = program.values[value].assigned_to;
                let in_place =
                    target.filter(|&variable| self.claim(variable, index, &mut launch, output));
                copied_back.extend(
                    target
                        .filter(|_| in_place.is_none())
                        .map(|variable| (value, variable)),
                );
                let home = in_place
                    .map(Place::Variable)
                    .or_else(|| self.inherit(index, &mut launch, output))
                    .unwrap_or_else(|| Place::Arena(self.reserve(spec.bytes())));
                self.homes[value] = Some(home);
            }
            let is_empty = launch
                .outputs
                .iter()
                .all(|&value| program.values[value].ty.spec().bytes() == 0);
            if !is_empty {
                let node = &program.nodes[launch.node];
                let mut scope = node.scope.clone();
                if launch.is_repeat {
                    scope.phase = Phase::Recompute;
                }
                self.add_step(&launch.work, [&launch.inputs, &launch.outputs], scope)?;
                if let Some(shard) = &program.shard
                    && let Op::AllReduce(_) = &node.op
                {
                    let mut step = self.plan.steps.pop().expect("one was just added");
                    let len = program.values[node.outputs.start].ty.shape().size();
                    step.kernel =
                        shard.all_reduce_after(self.plan.engine.device(), step.kernel, len);
                    if let Some(label) = &mut step.label {
                        label.operation = "sum over ranks".into();
                    }
                    self.plan.steps.push(step);
                }
            }
        }
        for (value, variable) in copied_back {
            let spec = program.values[value].ty.spec();
            let work = Work::single(&Elementwise::cast(spec.dtype).into(), &[spec], &[spec]);
            self.homes.push(Some(Place::Variable(variable)));
            self.add_step(
                &work,
                [&[value], &[self.homes.len() - 1]],
                Scope {
                    name: None,
                    phase: Phase::Update,
                },
            )?;
        }
        for output in &program.outputs {
            if let Place::Arena(lifetime) = self.touch(output.value) {
                self.plan.outputs.push((lifetime, program.spec(output)));
            }
        }
        Ok(())
    }

    /// Gives each thread the same scratch in every step. Cache lines that another core last wrote
    /// are slow to get.
    fn settle_shares(&mut self) {
        let is_shared = |step: &PlannedKernel| step.kernel.scratch_shares() > 1;
        let Some(common) = self
            .plan
            .steps
            .iter()
            .find(|step| is_shared(step))
            .map(|step| step.scratch)
        else {
            return;
        };
        let mut most_shares = 0;
        let mut most_bytes = 0;
        for (index, step) in self
            .plan
            .steps
            .iter_mut()
            .enumerate()
            .filter(|(_, step)| is_shared(step))
        {
            let shares = step.kernel.scratch_shares();
            let bytes = core::mem::take(&mut self.lifetimes[step.scratch].bytes);
            most_shares = most_shares.max(shares);
            most_bytes = most_bytes.max(bytes / shares);
            step.scratch = common;
            self.lifetimes[common].last = index;
        }
        self.lifetimes[common].bytes = most_shares * most_bytes;
        for step in self.plan.steps.iter_mut().filter(|step| is_shared(step)) {
            step.kernel.space_shares(most_bytes);
        }
    }

    pub fn finish(self) -> Result<Plan> {
        let (offsets, workspace_bytes) =
            layout::lay_out(&self.lifetimes, &|| self.plan.engine.check_interrupt())?;
        let mut plan = Plan {
            workspace_bytes,
            ..self.plan
        };
        plan.addresses = vec![Address::default(); plan.places.len()];
        for place in &mut plan.places {
            if let Place::Arena(at) = place {
                *at = offsets[*at];
            }
        }
        for step in &mut plan.steps {
            step.scratch = offsets[step.scratch];
        }
        for (at, _) in &mut plan.outputs {
            *at = offsets[*at];
        }
        Ok(plan)
    }

    /// Whether launch `index` may write an output straight into `variable`. If the launch also
    /// reads the old value, it is told so.
    fn claim(
        &self,
        variable: usize,
        index: usize,
        launch: &mut Cow<Launch>,
        output: usize,
    ) -> bool {
        let Some((reader, old)) = self.last_read[variable].filter(|&(reader, _)| reader >= index)
        else {
            return true;
        };
        if reader == index
            && matches!(
                launch.work,
                Work::Op(OpCall {
                    op: Op::PutRows(_),
                    ..
                })
            )
            && launch.inputs.iter().rposition(|&input| input == old) == Some(0)
            && let Work::Op(call) = &mut launch.to_mut().work
        {
            call.is_in_place = true;
            return true;
        }
        if reader > index || !launch.reads_in_step(old) {
            return false;
        }
        let launch = launch.to_mut();
        if let Some(fusion) = launch.work.fusion_mut() {
            let loads = &launch.inputs[launch.inputs.len() - fusion.inputs.len()..];
            fusion.outputs[output].overwrites = loads.iter().position(|&value| value == old);
            fusion.is_update |= fusion.outputs[output].overwrites.is_some();
        }
        true
    }

    /// The place of an input that launch `index` is the last to read, if it may write an output over that. The launch
    /// is told so. This saves more than room: those cache lines need not be fetched to be written.
    fn inherit(&self, index: usize, launch: &mut Cow<Launch>, output: usize) -> Option<Place> {
        let fusion = launch
            .work
            .fusion()
            .filter(|fusion| fusion.len >= MIN_INHERITED_LEN)?;
        let loads = &launch.inputs[launch.inputs.len() - fusion.inputs.len()..];
        let is_free = |load: usize| {
            let value = loads[load];
            self.last_use[value] == Some(index)
                && matches!(self.homes[value], Some(Place::Arena(_)))
                && fusion.inputs[load].spec.dtype == fusion.outputs[output].dtype
                && launch.reads_in_step(value)
                && fusion
                    .outputs
                    .iter()
                    .all(|store| store.overwrites != Some(load))
        };
        let load = (0..loads.len()).find(|&load| is_free(load))?;
        let place = self.homes[loads[load]];
        launch.to_mut().work.fusion_mut()?.outputs[output].overwrites = Some(load);
        place
    }

    /// Room in the arena from the next step on.
    fn reserve(&mut self, bytes: usize) -> usize {
        let now = self.plan.steps.len();
        self.lifetimes.push(Lifetime {
            bytes,
            first: now,
            last: now,
        });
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

    fn add_step(&mut self, work: &Work, operands: [&[usize]; 2], scope: Scope) -> Result<()> {
        let [inputs, outputs] = operands.map(|values| {
            let first = self.plan.places.len();
            for &value in values {
                let place = self.touch(value);
                self.plan.places.push(place);
            }
            first..self.plan.places.len()
        });
        let kernel = self.plan.engine.prepare(work)?;
        let label = self
            .plan
            .engine
            .device()
            .is_observed()
            .then(|| Box::new(Label::new(work, scope)));
        let scratch = self.reserve(kernel.scratch_bytes());
        self.plan.steps.push(PlannedKernel {
            kernel,
            inputs,
            outputs,
            scratch,
            label,
        });
        Ok(())
    }
}
