//! Noticing that a value which a closure has captured has changed, so that a recording of the
//! closure is never stale.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::{Rc, Weak};

use nnscript_core::Tensor;
use rhai::{Dynamic, FnPtr};

use crate::bindings::calls::types;
use crate::bindings::custom::Jit;
use crate::bindings::tensors::open_sizes::OpenSize;
use crate::runner::Run;

/// Arrays and maps are looked into only this deep.
const MAX_DEPTH: usize = 32;

/// What a closure had captured at one moment, and so had the closures among that. It keeps none of
/// those values alive.
#[derive(Default)]
pub(crate) struct CapturedValues(Vec<Captured>);

struct Captured {
    name: String,
    cell: Weak<RefCell<Dynamic>>,
    fingerprint: u64,
}

impl CapturedValues {
    pub fn of(run: &Run, closure: &FnPtr) -> Self {
        let mut captured = Vec::new();
        let mut seen = BTreeSet::new();
        let mut pending = vec![closure.clone()];
        while let Some(closure) = pending.pop() {
            let names = parameters(run, &closure).next().unwrap_or_default();
            for (index, value) in closure.curry().iter().enumerate() {
                let Some(cell) = run.captured_cell(value) else {
                    // A constant cannot change, but may be a closure whose captures can.
                    if !value.is_shared() {
                        fingerprint_finding(value, &mut pending);
                    }
                    continue;
                };
                if seen.insert(Rc::as_ptr(&cell).addr())
                    && let Ok(value) = cell.try_borrow()
                {
                    captured.push(Captured {
                        name: names.get(index).cloned().unwrap_or_default(),
                        cell: Rc::downgrade(&cell),
                        fingerprint: fingerprint_finding(&value, &mut pending),
                    });
                }
            }
        }
        Self(captured)
    }

    /// Without the variables that only a `for` changes.
    pub fn without_loop_variables(mut self, run: &Run) -> Self {
        self.0
            .retain(|captured| !run.is_loop_variable(&captured.name));
        self
    }

    /// The name of one that is no longer what it was.
    pub fn changed(&self) -> Option<&str> {
        let has_changed = |captured: &&Captured| {
            let Some(cell) = captured.cell.upgrade() else {
                return false;
            };
            cell.try_borrow()
                .is_ok_and(|value| fingerprint(&value) != captured.fingerprint)
        };
        self.0
            .iter()
            .find(has_changed)
            .map(|captured| captured.name.as_str())
    }
}

/// The parameters of each script function that `closure` may call, its captures first.
fn parameters(run: &Run, closure: &FnPtr) -> impl Iterator<Item = Vec<String>> {
    let functions = run.functions_named(closure.fn_name()).into_iter();
    functions.map(|function| function.params.iter().map(ToString::to_string).collect())
}

/// Whether `closure` is the script's own, and can be called with this many arguments.
pub(crate) fn takes(run: &Run, closure: &FnPtr, count: usize) -> bool {
    parameters(run, closure).any(|names| names.len() == closure.curry().len() + count)
}

/// `closure` with its own copies of what a script goes on to change while it builds a model: the
/// variable of a `for`, and the latest symbol or its size.
pub(crate) fn for_model(run: &Run, mut closure: FnPtr) -> FnPtr {
    let names = parameters(run, &closure).next().unwrap_or_default();
    for (value, name) in closure.iter_curry_mut().zip(&names) {
        if value.is_shared()
            && !value.is_locked()
            && (run.is_loop_variable(name) || has_symbol(value, 0))
        {
            *value = value.flatten_clone();
        }
    }
    closure
}

fn has_symbol(value: &Dynamic, depth: usize) -> bool {
    if let Ok(items) = value.as_array_ref() {
        return depth < MAX_DEPTH && items.iter().any(|item| has_symbol(item, depth + 1));
    }
    value.is::<OpenSize>()
        || value
            .read_lock::<Tensor>()
            .is_some_and(|tensor| tensor.is_symbolic())
}

/// A hash of plain data, in which a tensor or a handle counts by its identity.
pub(crate) fn fingerprint(value: &Dynamic) -> u64 {
    fingerprint_finding(value, &mut Vec::new())
}

/// The same, adding the closures in `value` to `closures`.
fn fingerprint_finding(value: &Dynamic, closures: &mut Vec<FnPtr>) -> u64 {
    let mut hasher = DefaultHasher::new();
    hash(value, 0, &mut hasher, closures);
    hasher.finish()
}

fn hash(value: &Dynamic, depth: usize, hasher: &mut DefaultHasher, closures: &mut Vec<FnPtr>) {
    if depth > MAX_DEPTH || value.is_locked() {
        return;
    }
    value.type_id().hash(hasher);
    if let Ok(items) = value.as_array_ref() {
        items.len().hash(hasher);
        items
            .iter()
            .for_each(|item| hash(item, depth + 1, hasher, closures));
    } else if let Ok(map) = value.as_map_ref() {
        map.len().hash(hasher);
        for (key, item) in map.iter() {
            key.hash(hasher);
            hash(item, depth + 1, hasher, closures);
        }
    } else if let Some(closure) = value.read_lock::<FnPtr>() {
        closure.fn_name().hash(hasher);
        for part in closure.curry() {
            match part.read_lock::<Dynamic>().filter(|_| part.is_shared()) {
                // What is in the cell is watched apart, since it may hold this very closure.
                Some(cell) => (&raw const *cell).addr().hash(hasher),
                None => hash(part, depth + 1, hasher, &mut Vec::new()),
            }
        }
        closures.push(closure.clone());
    } else if let Some(jit) = value.read_lock::<Jit>() {
        hash(&jit.closure().clone().into(), depth + 1, hasher, closures);
    } else if let Some(identity) = types::identity(value) {
        identity.hash(hasher);
    } else if let Ok(number) = value.as_float() {
        number.to_bits().hash(hasher);
    } else if let Ok(number) = value.as_int() {
        number.hash(hasher);
    } else {
        types::printed(value)
            .unwrap_or_else(|| value.to_string())
            .hash(hasher);
    }
}
