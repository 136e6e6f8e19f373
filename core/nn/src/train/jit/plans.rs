//! The plans of one function, and running them within the memory budget.

use alloc::{collections::BTreeSet, rc::Rc, string::String, vec::Vec};
use core::cell::{Cell, RefCell};

use crate::{
    Engine, Plan, Result, Spec, Tensor, Variable, Workspace,
    budget::{self, PlanOptions},
    collect::TryVec,
    ext::{EngineExt, VariableExt},
    nn::{Notes, PlanSettings},
    program,
    train::{
        Footprint, MetricState, OptimizerState, Precision,
        bytes::saturating_sum,
        runner::{missing_bytes, recompute_notice},
    },
};

const MAX_PLANS: usize = 16;

/// A function is warned of when it has been recorded this often, and for most of its calls.
const MANY_RECORDINGS: usize = 2 * MAX_PLANS;

/// One call of a function. `T` is what its caller keeps with a recording, such as the arguments
/// that are not tensors.
pub trait Recorder<T> {
    /// Calls the function.
    fn record(&self, inputs: &[Tensor]) -> Result<(Vec<Tensor>, T)>;

    /// Whether an earlier recording holds for this call, if its inputs have the same shapes.
    fn suits(&self, about: &T) -> bool;
}

/// The latest plans of a function, and the workspace that they share.
pub struct Plans<T> {
    engine: Engine,
    pub(super) precision: Precision,
    /// The most recently used comes last.
    recordings: RefCell<Vec<Recording<T>>>,
    workspace: RefCell<Option<Workspace>>,
    calls: Cell<usize>,
    times_recorded: Cell<usize>,
    has_warned_of_recompute: Cell<bool>,
}

struct Recording<T> {
    plan: Plan,
    /// Those of the plan's inputs, among which are the masks.
    specs: Vec<Spec>,
    masked_inputs: Vec<bool>,
    masked_outputs: Vec<bool>,
    settings: PlanSettings,
    /// For the footprint.
    weights: Vec<Variable>,
    optimizer_state: Vec<Variable>,
    /// The warning that it recomputes activations, until its first run.
    notice: Option<String>,
    about: Rc<T>,
}

/// The tensors and then their masks, with which of them have one.
fn with_masks(tensors: &[Tensor]) -> (Vec<Tensor>, Vec<bool>) {
    let masks = tensors.iter().filter_map(Tensor::mask);
    let is_masked = tensors.iter().map(|tensor| tensor.mask().is_some());
    (
        tensors.iter().chain(masks).cloned().collect(),
        is_masked.collect(),
    )
}

/// What [`with_masks`] was given.
fn attach_masks(all: &[Tensor], is_masked: &[bool]) -> Vec<Tensor> {
    let mut masks = all[is_masked.len()..].iter();
    let attach = |(tensor, &is_masked): (&Tensor, &bool)| {
        if is_masked {
            tensor.with_mask(masks.next())
        } else {
            tensor.clone()
        }
    };
    all.iter().zip(is_masked).map(attach).collect()
}

impl<T> Plans<T> {
    /// With no plan yet.
    pub fn new(engine: &Engine, precision: Precision) -> Self {
        Self {
            engine: engine.clone(),
            precision,
            recordings: RefCell::default(),
            workspace: RefCell::default(),
            calls: Cell::default(),
            times_recorded: Cell::default(),
            has_warned_of_recompute: Cell::default(),
        }
    }

    /// The engine that they run on.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// How many plans it holds.
    pub fn count(&self) -> usize {
        self.recordings.borrow().len()
    }

    /// Drops the plans, since something that they were recorded from has changed.
    pub fn clear(&self) {
        self.recordings.take();
    }

    /// Frees the workspace until the next run.
    pub(super) fn release_workspace(&self) {
        self.workspace.take();
    }

    /// The function's outputs, from a plan that is recorded first if there is none for this call.
    pub fn run(
        &self,
        inputs: &[Tensor],
        recorder: &dyn Recorder<T>,
    ) -> Result<(Vec<Tensor>, Rc<T>)> {
        if self.engine.is_following_operations() || program::is_building(inputs) {
            let (outputs, about) = recorder.record(inputs)?;
            return Ok((outputs, Rc::new(about)));
        }
        self.calls.update(|calls| calls + 1);
        let (inputs, is_masked) = with_masks(inputs);
        let mut recording = self.take_recording(&inputs, is_masked, recorder)?;
        let outputs = self.replay(&mut recording, &inputs, recorder);
        let about = recording.about.clone();
        self.put_back(recording);
        Ok((outputs?, about))
    }

    /// What [`run`](Self::run) would hold at its peak, beside the inputs.
    pub fn footprint(&self, inputs: &[Tensor], recorder: &dyn Recorder<T>) -> Result<Footprint> {
        let (inputs, is_masked) = with_masks(inputs);
        let mut recording = self.take_recording(&inputs, is_masked, recorder)?;
        let footprint = self
            .recompute_if_needed(&mut recording, recorder)
            .map(|_| self.footprint_of(&recording));
        self.put_back(recording);
        footprint
    }

    fn take_recording(
        &self,
        inputs: &[Tensor],
        is_masked: Vec<bool>,
        recorder: &dyn Recorder<T>,
    ) -> Result<Recording<T>> {
        let suits = |it: &Recording<T>| {
            it.specs.iter().copied().eq(inputs.iter().map(Tensor::spec))
                && it.masked_inputs == is_masked
                && recorder.suits(&it.about)
        };
        let index = self.recordings.borrow().iter().rposition(suits);
        let found = index.map(|index| self.recordings.borrow_mut().remove(index));
        if let Some(recording) = found.filter(|it| it.settings.are_unchanged(&self.engine)) {
            return Ok(recording);
        }
        self.times_recorded.update(|times| times + 1);
        if self.times_recorded.get() == MANY_RECORDINGS && self.calls.get() < 2 * MANY_RECORDINGS {
            self.engine.warn(format_args!(
                "this function has been recorded and planned {MANY_RECORDINGS} times, which is \
                 slow\n\
                 help: pad its inputs to a few shapes, and pass what changes as a tensor or keep \
                 it in a Variable"
            ));
        }
        self.record(
            inputs.iter().map(Tensor::spec).collect(),
            is_masked,
            None,
            recorder,
        )
    }

    fn put_back(&self, recording: Recording<T>) {
        let mut recordings = self.recordings.borrow_mut();
        if recordings.len() == MAX_PLANS {
            recordings.remove(0);
        }
        recordings.push(recording);
    }

    fn record(
        &self,
        specs: Vec<Spec>,
        masked_inputs: Vec<bool>,
        most_bytes: Option<usize>,
        recorder: &dyn Recorder<T>,
    ) -> Result<Recording<T>> {
        let engine = &self.engine;
        let options = PlanOptions {
            mixed_precision: self.precision == Precision::MixedBfloat16,
            most_bytes,
        };
        let notes = Notes::new(false);
        let mut recorded = None;
        let plan = budget::plan_with(engine, &specs, options, |inputs| {
            let (outputs, about) = notes.during(engine, || {
                recorder.record(&attach_masks(inputs, &masked_inputs))
            })?;
            let (outputs, is_masked) = with_masks(&outputs);
            recorded = Some((is_masked, about));
            Ok(outputs)
        })?;
        let (masked_outputs, about) = recorded.expect("a plan calls its function");

        let optimizer_state = Vec::from_iter(
            notes
                .all::<OptimizerState>()
                .iter()
                .flat_map(OptimizerState::state),
        );
        let metrics = Vec::from_iter(
            notes
                .all::<MetricState>()
                .iter()
                .flat_map(MetricState::variables),
        );
        let others = BTreeSet::from_iter(
            optimizer_state
                .iter()
                .chain(&metrics)
                .map(Variable::identity),
        );
        let mut weights = Vec::from_iter(
            budget::variables(&plan)
                .iter()
                .map(|(variable, _)| variable.clone()),
        );
        weights.retain(|variable| {
            variable.spec().dtype.is_float() && !others.contains(&variable.identity())
        });
        let settings = PlanSettings::of(engine, &notes.layers.borrow(), weights.iter().cloned());
        Ok(Recording {
            plan,
            specs,
            masked_inputs,
            masked_outputs,
            settings,
            weights,
            optimizer_state,
            notice: None,
            about: Rc::new(about),
        })
    }

    fn held_bytes(&self) -> usize {
        self.workspace.borrow().as_ref().map_or(0, Workspace::bytes)
    }

    /// What a run has yet to allocate, beside its workspace.
    fn fixed_bytes(plan: &Plan) -> usize {
        missing_bytes(&[plan]).saturating_add(Self::output_bytes(plan))
    }

    fn output_bytes(plan: &Plan) -> usize {
        saturating_sum(plan.output_specs().map(|spec| spec.bytes()))
    }

    fn footprint_of(&self, recording: &Recording<T>) -> Footprint {
        let plan = &recording.plan;
        let temporary = self
            .held_bytes()
            .max(plan.workspace_bytes())
            .saturating_add(Self::output_bytes(plan));
        Footprint::of(
            &[plan],
            &recording.weights,
            &recording.optimizer_state,
            temporary,
        )
    }

    /// If the plan does not fit as it is, returns the free bytes and what bounds them. It is
    /// replaced if recomputing activations makes it fit.
    fn recompute_if_needed(
        &self,
        recording: &mut Recording<T>,
        recorder: &dyn Recorder<T>,
    ) -> Result<Option<(usize, String)>> {
        let fixed = Self::fixed_bytes(&recording.plan);
        let wanted = recording.plan.workspace_bytes();
        let more = fixed.saturating_add(wanted.saturating_sub(self.held_bytes()));
        let Some((free, bound)) = budget::room_below(&self.engine, more) else {
            return Ok(None);
        };
        let free = free + self.held_bytes();
        if let Some(room) = free.checked_sub(fixed).filter(|&room| room < wanted) {
            let leaner = self.record(
                recording.specs.clone(),
                recording.masked_inputs.clone(),
                Some(room),
                recorder,
            )?;
            let taken = leaner.plan.workspace_bytes();
            if taken <= room {
                *recording = Recording {
                    notice: budget::recomputes(&leaner.plan)
                        .then(|| recompute_notice(wanted, &bound, taken)),
                    ..leaner
                };
            }
        }
        Ok(Some((free, bound)))
    }

    /// Fails before allocating anything if the budget cannot be met.
    fn make_room(&self, recording: &mut Recording<T>, recorder: &dyn Recorder<T>) -> Result<()> {
        let Some((free, bound)) = self.recompute_if_needed(recording, recorder)? else {
            return Ok(());
        };
        self.release_workspace();
        let taken = recording.plan.workspace_bytes();
        let needed = Self::fixed_bytes(&recording.plan).saturating_add(taken);
        if needed > free {
            let error = self.footprint_of(recording).out_of_memory(
                &self.engine,
                "this step",
                needed,
                (free, &bound),
            );
            return Err(error.with_help(
                "use a smaller batch, let go of what is no longer needed, or allow more memory",
            ));
        }
        Ok(())
    }

    fn replay(
        &self,
        recording: &mut Recording<T>,
        inputs: &[Tensor],
        recorder: &dyn Recorder<T>,
    ) -> Result<Vec<Tensor>> {
        self.make_room(recording, recorder)?;
        if let Some(notice) = recording.notice.take()
            && !self.has_warned_of_recompute.replace(true)
        {
            self.engine.warn(format_args!("{notice}"));
        }
        let plan = &mut recording.plan;
        // A workspace that is too small is freed first, and initializers run before the next is
        // made.
        let kept = self
            .workspace
            .take()
            .filter(|it| it.bytes() >= plan.workspace_bytes());
        let mut workspace = match kept {
            Some(workspace) => workspace,
            None => {
                budget::make_variables(plan)?;
                Workspace::new(&self.engine, plan.workspace_bytes())?
            }
        };
        let count = plan.output_specs().count();
        let outputs = plan
            .run(&mut workspace, inputs)
            .and_then(|outputs| (0..count).map(|index| outputs.get(index)).try_vec());
        self.workspace.replace(Some(workspace));
        // With no output, nothing has yet waited for a bad index to be reported.
        self.engine.finish()?;
        Ok(attach_masks(&outputs?, &recording.masked_outputs))
    }
}
