//! What a profiler is told. The engine has no clock, so the observer takes the times.

use alloc::{format, string::String, vec::Vec};

use super::{Device, Origin, Scope};
use crate::{
    backend::{Fusion, OpCall, Term, Work},
    error::Result,
    op::{Function, Op},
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
    /// Where it was asked for.
    pub scope: Scope,
}

/// Is told of each [`Observation`].
pub type Observer = dyn Fn(Observation);

impl Label {
    pub(crate) fn new(work: &Work, scope: Scope) -> Self {
        let operation = match work {
            Work::Op(OpCall {
                op: Op::Subprogram(op),
                ..
            }) => format!("{op:?}"),
            Work::Op(call) => call.op.kind().into(),
            Work::WithEpilogue(call, _) => format!("{} + elementwise", call.op.kind()),
            Work::Elementwise(fusion) => only_function(fusion).unwrap_or("elementwise".into()),
        };
        Self { operation, scope }
    }

    pub(crate) fn of_group(works: &[&Work], scope: Scope) -> Self {
        let operation = |work: &&Work| Self::new(work, Scope::default()).operation;
        Self {
            operation: Vec::from_iter(works.iter().map(operation)).join(", "),
            scope,
        }
    }
}

fn only_function(fusion: &Fusion) -> Option<String> {
    let mut functions = fusion
        .terms
        .iter()
        .filter(|term| matches!(term, Term::Apply(..)));
    match (functions.next()?, functions.next()) {
        (Term::Apply(Function::Unary(function), _), None) => Some(format!("{function:?}")),
        (Term::Apply(Function::Binary(function), _), None) => Some(format!("{function:?}")),
        _ => None,
    }
}

impl Device {
    pub fn is_observed(&self) -> bool {
        self.observer.borrow().is_some()
    }

    pub fn tell(&self, observation: Observation) {
        if let Some(observer) = &*self.observer.borrow() {
            self.while_busy(|| observer(observation));
        }
    }

    /// Runs a kernel, and tells the observer if it has a label.
    pub fn timed(&self, label: Option<&Label>, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(label) = label else { return run() };
        self.tell(Observation::Started);
        let result = run().and_then(|()| self.backend.finish());
        self.tell(Observation::Finished(label));
        result
    }
}
