//! What ends a run from outside: the host's cancellation, and its limits on operations, heap and
//! stack.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use nnscript_engine::ext::Bytes;
use rhai::Instant;

use crate::Host;
use crate::heap::{self, Mark};

/// How long a cancelled script may go on in order to leave a backup.
const GRACE: Duration = Duration::from_secs(30);
/// Left free for the deepest native call, such as planning a model.
const STACK_RESERVE: usize = 512 << 10;
/// More than Rhai's parser needs for a level of nesting, even unoptimised.
const STACK_FOR_EACH_LEVEL: usize = 16 << 10;
const MAX_EXPRESSION_DEPTH: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub operations: Option<u64>,
    pub heap_bytes: Option<usize>,
    pub stack_bytes: usize,
}

impl Default for Limits {
    /// The smallest stack that a thread commonly has is that of the main one on Windows.
    fn default() -> Self {
        Self {
            operations: None,
            heap_bytes: None,
            stack_bytes: 1 << 20,
        }
    }
}

impl Limits {
    pub fn expression_depth(&self) -> usize {
        (self.stack_bytes / STACK_FOR_EACH_LEVEL).clamp(1, MAX_EXPRESSION_DEPTH)
    }

    pub fn can_be_kept(&self) -> bool {
        self.heap_bytes.is_none() || heap::is_metered()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Stop {
    Cancelled,
    Operations(u64),
    Heap(usize),
    Stack(usize),
}

impl Stop {
    pub fn message(self) -> String {
        match self {
            Self::Cancelled => "interrupted".to_owned(),
            Self::Operations(limit) => format!(
                "the script has used up its budget of {limit} operations\nhelp: look for a loop \
                 that does not end"
            ),
            Self::Heap(limit) => format!(
                "the script needs more than the {} of memory that it may use\n\
                 help: look for an array, a map or a string that keeps growing",
                Bytes(limit)
            ),
            Self::Stack(bytes) => format!(
                "calls are nested too deep for a stack of {}\nhelp: look for a recursion that \
                 does not end",
                Bytes(bytes)
            ),
        }
    }
}

/// Keeps one run within its limits. Once it has said to stop it goes on saying so, whatever catches
/// the error.
pub(super) struct Watch {
    pub limits: Limits,
    host: Rc<dyn Host>,
    heap_mark: Mark,
    stack_start: Cell<usize>,
    operations: Cell<u64>,
    stop: Cell<Option<Stop>>,
    deferrals: Cell<usize>,
    cancelled_at: Cell<Option<Instant>>,
}

impl Watch {
    pub fn new(limits: Limits, host: Rc<dyn Host>) -> Self {
        let (stack_start, operations, stop, deferrals, cancelled_at) = Default::default();
        Self {
            limits,
            host,
            heap_mark: Mark::now(),
            stack_start,
            operations,
            stop,
            deferrals,
            cancelled_at,
        }
    }

    /// Begins a script with a fresh budget.
    pub fn start(&self) {
        self.stack_start.set(stack_position());
        self.operations.set(0);
        self.stop.set(None);
        self.cancelled_at.set(None);
    }

    pub fn stop(&self) -> Option<Stop> {
        self.stop.get()
    }

    /// Counts one of the script's operations, or one batch of a model's. Says whether to stop.
    pub fn tick(&self) -> bool {
        self.operations.update(|count| count + 1);
        if self.stop.get().is_none() {
            self.stop.set(self.overrun());
        }
        self.stop.get().is_some()
    }

    fn overrun(&self) -> Option<Stop> {
        let Limits {
            operations,
            stack_bytes,
            ..
        } = self.limits;
        if self.is_cancelled() {
            return Some(Stop::Cancelled);
        }
        if let Some(limit) = operations.filter(|&limit| self.operations.get() > limit) {
            return Some(Stop::Operations(limit));
        }
        let usable = stack_bytes - STACK_RESERVE.min(stack_bytes / 2);
        if self.stack_start.get().saturating_sub(stack_position()) > usable {
            return Some(Stop::Stack(stack_bytes));
        }
        self.heap_overrun(0)
    }

    /// Says whether to stop rather than allocate `bytes` more.
    pub fn refuses(&self, bytes: usize) -> bool {
        self.stop
            .update(|stop| stop.or_else(|| self.heap_overrun(bytes)));
        self.stop.get().is_some()
    }

    fn heap_overrun(&self, more: usize) -> Option<Stop> {
        let is_passed = |&limit: &usize| self.heap_mark.growth().saturating_add(more) > limit;
        self.limits.heap_bytes.filter(is_passed).map(Stop::Heap)
    }

    fn is_cancelled(&self) -> bool {
        if !self.host.is_cancelled() {
            return false;
        }
        self.cancelled_at
            .update(|first| first.or_else(|| Some(Instant::now())));
        self.deferrals.get() == 0
            || self
                .cancelled_at
                .get()
                .is_some_and(|first| first.elapsed() >= GRACE)
    }

    pub fn defer_cancellation(self: &Rc<Self>) -> impl Drop + use<> {
        struct Deferral(Rc<Watch>);
        impl Drop for Deferral {
            fn drop(&mut self) {
                self.0.deferrals.update(|count| count - 1);
            }
        }
        self.deferrals.update(|count| count + 1);
        Deferral(Rc::clone(self))
    }
}

/// Stacks grow downwards on every target that has `std`.
fn stack_position() -> usize {
    let marker = 0u8;
    std::hint::black_box(&raw const marker).addr()
}
