//! From launches to a plan: where each value lives, and for how long.

use alloc::{borrow::Cow, boxed::Box, vec, vec::Vec};

use super::{
    Place, Plan, PlannedKernel,
    fuse::Launch,
    layout::{self, Lifetime},
};
use crate::{
    backend::{Address, Group, Grouping, Kernel, OpCall, PrepareGroup, Work},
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
    /// The values that could not be written straight into their variables, with those variables.
    copied_back: Vec<(usize, usize)>,
}

impl Assembly {
    pub fn new(
        engine: &Engine,
        program: &Program,
        launches: &[Launch],
        grouping: Grouping,
    ) -> Result<Self> {
        let launches = Vec::from_iter(grouping.order.iter().map(|&index| &launches[index]));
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
            are_addresses_whole: false,
            one_of_each_buffer: Vec::new(),
            outputs: Vec::new(),
            workspace_bytes: 0,
            live_bytes: 0,
            recomputes: launches.iter().any(|launch| launch.is_repeat),
        };
        let homes = program.values.iter().map(home).collect();
        let mut assembly = Self {
            plan,
            homes,
            lifetimes: Vec::new(),
            last_read,
            last_use,
            copied_back: Vec::new(),
        };
        assembly.add_steps(program, &launches, grouping.groups)?;
        assembly.settle_shares();
        assembly.plan.live_bytes = layout::live_bytes(&assembly.lifetimes);
        Ok(assembly)
    }

    /// The least that its arena could be.
    pub fn live_bytes(&self) -> usize {
        self.plan.live_bytes
    }

    fn add_steps(
        &mut self,
        program: &Program,
        launches: &[&Launch],
        groups: Vec<Group>,
    ) -> Result<()> {
        let mut groups = groups.into_iter().peekable();
        let mut members = Vec::new();
        for (index, launch) in launches.iter().enumerate() {
            if (index + 1).is_multiple_of(STEPS_BETWEEN_CHECKS) {
                self.plan.engine.check_interrupt()?;
            }
            let is_member = groups
                .peek()
                .is_some_and(|group| group.members.contains(&index));
            let launch = self.place_outputs(program, index, launch, is_member);
            if !is_member {
                self.add_launch(program, &launch)?;
                continue;
            }
            members.push(launch);
            if let Some(group) = groups.next_if(|group| group.members.end == index + 1) {
                self.add_group(program, &members, group.prepare);
                members.clear();
            }
        }
        for (value, variable) in core::mem::take(&mut self.copied_back) {
            let spec = program.values[value].ty.spec();
            let work = Work::single(&Elementwise::cast(spec.dtype).into(), &[spec], &[spec]);
            self.homes.push(Some(Place::Variable(variable)));
            let scope = Scope {
                name: None,
                phase: Phase::Update,
            };
            let kernel = self.plan.engine.prepare(&work)?;
            self.add_step(kernel, [&[value], &[self.homes.len() - 1]], || {
                Label::new(&work, scope)
            });
        }
        for output in &program.outputs {
            if let Place::Arena(lifetime) = self.touch(output.value) {
                self.plan.outputs.push((lifetime, program.spec(output)));
            }
        }
        Ok(())
    }

    /// Finds homes for the outputs of launch `index`, and gives the launch back knowing what it overwrites.
    fn place_outputs<'a>(
        &mut self,
        program: &Program,
        index: usize,
        launch: &'a Launch,
        is_in_group: bool,
    ) -> Cow<'a, Launch> {
        let mut launch = Cow::Borrowed(launch);
        for output in 0..launch.outputs.len() {
            let value = launch.outputs[output];
            let target = program.values[value].assigned_to;
            let mut home = target
                .filter(|&variable| self.claim(variable, index, &mut launch, output))
                .map(Place::Variable);
            if home.is_none() {
                self.copied_back
                    .extend(target.map(|variable| (value, variable)));
            }
            // Another member of a group may still be reading what this one has finished with.
            if home.is_none() && !is_in_group {
                home = self.inherit(index, &mut launch, output);
            }
            let bytes = program.values[value].ty.spec().bytes();
            self.homes[value] = home.or_else(|| Some(Place::Arena(self.reserve(bytes))));
        }
        launch
    }

    fn add_launch(&mut self, program: &Program, launch: &Launch) -> Result<()> {
        let is_empty = |&value: &usize| program.values[value].ty.spec().bytes() == 0;
        if launch.outputs.iter().all(is_empty) {
            return Ok(());
        }
        let node = &program.nodes[launch.node];
        let sum_over = program
            .shard
            .as_ref()
            .filter(|_| matches!(node.op, Op::AllReduce(_)));
        let mut kernel = self.plan.engine.prepare(&launch.work)?;
        if let Some(shard) = sum_over {
            let len = program.values[node.outputs.start].ty.shape().size();
            kernel = shard.all_reduce_after(self.plan.engine.device(), kernel, len);
        }
        self.add_step(kernel, [&launch.inputs, &launch.outputs], || {
            let mut label = Label::new(&launch.work, node.scope.clone());
            if launch.is_repeat {
                label.scope.phase = Phase::Recompute;
            }
            if sum_over.is_some() {
                label.operation = "sum over ranks".into();
            }
            label
        });
        Ok(())
    }

    fn add_group(&mut self, program: &Program, members: &[Cow<Launch>], prepare: PrepareGroup) {
        let works = Vec::from_iter(members.iter().map(|member| &member.work));
        let inputs = Vec::from_iter(members.iter().flat_map(|member| &member.inputs).copied());
        let outputs = Vec::from_iter(members.iter().flat_map(|member| &member.outputs).copied());
        self.add_step(prepare(&works), [&inputs, &outputs], || {
            Label::of_group(&works, program.nodes[members[0].node].scope.clone())
        });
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
        plan.one_of_each_buffer = one_of_each_buffer(&plan);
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
        let (_, loads) = launch.split_inputs();
        let load = loads.iter().position(|&value| value == old);
        if let Some(fusion) = launch.to_mut().work.fusion_mut() {
            fusion.outputs[output].overwrites = load;
            fusion.is_update |= load.is_some();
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
        let (_, loads) = launch.split_inputs();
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

    fn add_step(
        &mut self,
        kernel: Box<dyn Kernel>,
        operands: [&[usize]; 2],
        label: impl FnOnce() -> Label,
    ) {
        let [inputs, outputs] = operands.map(|values| {
            let first = self.plan.places.len();
            for &value in values {
                let place = self.touch(value);
                self.plan.places.push(place);
            }
            first..self.plan.places.len()
        });
        let label = self
            .plan
            .engine
            .device()
            .is_observed()
            .then(|| Box::new(label()));
        let scratch = self.reserve(kernel.scratch_bytes());
        self.plan.steps.push(PlannedKernel {
            kernel,
            inputs,
            outputs,
            scratch,
            label,
        });
    }
}

/// The first of a plan's operands that lies in each buffer.
fn one_of_each_buffer(plan: &Plan) -> Vec<usize> {
    let first_constant = plan.inputs.len();
    let first_variable = first_constant + plan.constants.len();
    let arena = first_variable + plan.variables.len();
    let mut is_seen = vec![false; arena + 1];
    let is_first = |&operand: &usize| {
        let buffer = match plan.places[operand] {
            Place::Input(index) => index,
            Place::Constant(index) => first_constant + index,
            Place::Variable(index) => first_variable + index,
            Place::Arena(_) => arena,
        };
        !core::mem::replace(&mut is_seen[buffer], true)
    };
    (0..plan.places.len()).filter(is_first).collect()
}
