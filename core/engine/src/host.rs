//! What a host can plug into an engine: a back end, a profiler, and a probe of its free memory.

use alloc::{boxed::Box, rc::Rc};

pub use crate::device::{HeapProbe, Label, Observation, Observer};
use crate::{
    backend::Backend,
    cpu::{Cpu, Isa},
    tensor::Engine,
};

/// An engine that computes on `backend`.
pub fn engine(backend: impl Backend + 'static) -> Engine {
    Engine::new(Box::new(backend))
}

/// The CPU's back end on one thread, for a host's own to leave some work to.
pub fn cpu_backend() -> impl Backend {
    Cpu::new(Isa::detect(), None)
}

/// Whether an [observer](observe) is present, and so new plans time their kernels.
pub fn is_observed(engine: &Engine) -> bool {
    engine.device().is_observed()
}

/// Has `observer` told of all that `engine` does, in place of any earlier one. It must not use the
/// engine. The kernels of plans made from now on run one at a time, so that each can be timed.
pub fn observe(engine: &Engine, observer: Option<Rc<Observer>>) {
    engine.device().observer.replace(observer);
}

/// Whether an engine's tensors are in the host's heap.
pub fn is_on_heap(engine: &Engine) -> bool {
    engine.device().backend.capacity() == usize::MAX
}

/// Tells an engine how to learn what the host has free, so that work which the system would kill is
/// refused.
pub fn probe_heap_with(engine: &Engine, free_bytes: HeapProbe) {
    engine.device().heap_probe.set(Some(free_bytes));
}
