//! Frees what closure cycles hold, when a run ends.
//!
//! Rhai keeps a captured variable in a counted cell, and never frees a cycle such as `m.f = || m`.
//! Each such cell is therefore swapped, before any closure has it, for one that is also known here.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};

use rhai::{AST, Dynamic, ImmutableString, Scope};

use super::CLOSURE_PREFIX;

/// What a file's functions reach as `global::NAME`.
type Constants = RefCell<BTreeMap<ImmutableString, Dynamic>>;

/// Every cell that may be alive, by the address of its value.
#[derive(Default)]
pub(crate) struct Captures {
    cells: BTreeMap<usize, Weak<RefCell<Dynamic>>>,
    /// How many were alive at the last sweep.
    survivors: usize,
    constants: Vec<Weak<Constants>>,
}

impl Captures {
    /// Takes over the variable's cell if it is a new one. Rhai reads a variable just after sharing
    /// it and just before handing it to the closure, so at that moment the scope is its only owner.
    pub fn adopt(&mut self, scope: &mut Scope, name: &str) {
        // A constant is not found here, and a cycle cannot be closed through one.
        let Some(variable) = scope.get_mut(name).filter(|variable| variable.is_shared()) else {
            return;
        };
        let address = variable
            .read_lock::<Dynamic>()
            .map(|value| (&raw const *value).addr());
        if address.is_none_or(|address| self.cells.contains_key(&address)) {
            return;
        }
        *variable = self.share(variable.take().flatten());
    }

    /// `value` in a new cell that is known here.
    pub fn share(&mut self, value: Dynamic) -> Dynamic {
        let cell = Rc::new(RefCell::new(value));
        self.cells
            .insert(cell.as_ptr().addr(), Rc::downgrade(&cell));
        if self.cells.len() > 2 * self.survivors + 16 {
            self.sweep();
        }
        cell.into()
    }

    /// Takes note of a file's constants, which a closure that the engine keeps can make part of a
    /// cycle.
    pub fn adopt_constants(&mut self, constants: &Rc<Constants>) {
        let constants = Rc::downgrade(constants);
        self.constants
            .retain(|known| known.strong_count() > 0 && !known.ptr_eq(&constants));
        self.constants.push(constants);
    }

    /// The cell that a captured `value` is in.
    pub fn cell_of(&self, value: &Dynamic) -> Option<Rc<RefCell<Dynamic>>> {
        let address = value
            .read_lock::<Dynamic>()
            .map(|value| (&raw const *value).addr());
        self.cells.get(&address?)?.upgrade()
    }

    /// Forgets the cells that have been dropped.
    pub fn sweep(&mut self) {
        self.cells.retain(|_, cell| cell.strong_count() > 0);
        self.survivors = self.cells.len();
    }

    /// Empties every cell, which breaks every cycle.
    pub fn release(&mut self) {
        // Holding them all first keeps a long chain from being dropped recursively.
        let cells: Vec<_> = std::mem::take(&mut self.cells)
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        for cell in cells.iter() {
            drop(cell.take());
        }
        for constants in self.constants.drain(..).filter_map(|weak| weak.upgrade()) {
            drop(constants.take());
        }
    }
}

/// Removes the closures that can no longer be called.
///
/// Rhai compiles a closure to a function. Every pointer to it shares the string that is its name,
/// so a function that is the only owner of its name can never be called again.
pub(crate) fn drop_unused_closures(functions: &mut AST) {
    let names = functions.iter_fn_def().map(|function| &function.name);
    let unused = names.filter(|name| name.starts_with(CLOSURE_PREFIX) && name.strong_count() == 1);
    let unused: BTreeSet<String> = unused.map(ToString::to_string).collect();
    if !unused.is_empty() {
        functions.retain_functions(|_, _, name, _| !unused.contains(name));
    }
}
