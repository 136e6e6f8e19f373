//! What a profiler is told. The engine has no clock, so the observer takes the times.

use alloc::{format, rc::Rc, string::String};

use crate::{
    Engine, Origin, Result,
    backend::{Formula, Term, Work},
    op::Function,
    scope::Scope,
};

/// Something that has just happened on an engine.
#[derive(Clone, Copy, Debug)]
pub enum Observation<'a> {
    /// What this place holds has changed by so many bytes.
    Held(Origin, isize),
    /// A kernel is about to start.
    Started,
    /// It has finished, on the device too.
    Finished(&'a Label),
    /// A plan has been laid out.
    Planned {
        /// The size of its arena.
        arena_bytes: usize,
        /// The most of that which is ever in use at once.
        live_bytes: usize,
    },
}

/// What a kernel is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    /// Such as `Conv + elementwise`.
    pub operation: String,
    /// The layer and the part of the step.
    pub scope: Scope,
}

/// What is told.
pub type Observer = dyn Fn(Observation);

impl Label {
    pub(crate) fn new(work: &Work, scope: Scope) -> Self {
        let operation = match work {
            Work::Op(call) => call.op.name().into(),
            Work::Fused(call, _) => format!("{} + elementwise", call.op.name()),
            Work::Formula(formula) => only_function(formula).unwrap_or("elementwise".into()),
        };
        Self { operation, scope }
    }
}

fn only_function(formula: &Formula) -> Option<String> {
    let mut functions = formula.terms.iter().filter(|term| matches!(term, Term::Apply(..)));
    match (functions.next()?, functions.next()) {
        (Term::Apply(Function::Unary(function), _), None) => Some(format!("{function:?}")),
        (Term::Apply(Function::Binary(function), _), None) => Some(format!("{function:?}")),
        _ => None,
    }
}

/// Has `observer` told of all that `engine` does, in place of any earlier one. It must not use the engine.
/// The kernels of plans made from now on run one at a time, so that each can be timed.
pub fn observe(engine: &Engine, observer: Option<Rc<Observer>>) {
    engine.0.observer.replace(observer);
}

impl Engine {
    pub(crate) fn is_observed(&self) -> bool {
        self.0.observer.borrow().is_some()
    }

    pub(crate) fn tell(&self, observation: Observation) {
        if let Some(observer) = &*self.0.observer.borrow() {
            self.while_busy(|| observer(observation));
        }
    }

    /// Runs a kernel, and tells the observer if it has a label.
    pub(crate) fn timed(&self, label: Option<&Label>, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(label) = label else { return run() };
        self.tell(Observation::Started);
        let result = run().and_then(|()| self.0.backend.finish());
        self.tell(Observation::Finished(label));
        result
    }
}
