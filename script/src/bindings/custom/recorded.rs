//! A closure that becomes part of a model: a layer, a loss, or an option such as an activation.

use std::cell::RefCell;
use std::rc::Rc;

use nnscript_core::config::Value;
use nnscript_core::{Error, ErrorKind, Tensor};
use nnscript_engine::ext::{EngineExt, Guard};
use nnscript_nn::binding;
use rhai::{Dynamic, FnPtr};

use crate::bindings::calls::call::Site;
use crate::bindings::calls::classes;
use crate::bindings::calls::convert::is_tensor;
use crate::bindings::calls::strings::has_strings;
use crate::fault::Result;
use crate::rhai_workarounds::captured_values::{self, CapturedValues};
use crate::rhai_workarounds::stored_site::StoredSite;

/// The engine calls it to record its operations. Those refuse to run once a value that it captured
/// has changed.
pub(crate) struct RecordedClosure {
    site: StoredSite,
    closure: FnPtr,
    captured: Rc<RefCell<CapturedValues>>,
    guard: Rc<Guard>,
}

/// The error for a recording that took `name` for a constant.
pub(super) fn stale(name: &str, what: &str) -> Error {
    let message = format!("{name} has changed since {what}, which captured it, was recorded");
    Error::new(ErrorKind::Argument, message).with_help(format!(
        "for a value that changes, write let {name} = Variable(.., #{{ trainable: false }}) and \
         {name}.assign(..); to keep the first value, capture a copy in a variable of its own"
    ))
}

impl RecordedClosure {
    /// `what` reads like "a Lambda".
    pub fn new(site: Site, closure: FnPtr, what: &'static str) -> Self {
        let captured = Rc::new(RefCell::new(CapturedValues::default()));
        let watched = Rc::clone(&captured);
        let run = Rc::downgrade(site.run);
        // The end of a run empties every captured variable, and the host may keep the model.
        let guard = move || match watched.borrow().changed() {
            Some(name) if run.upgrade().is_some_and(|run| run.is_running()) => {
                Err(stale(name, what))
            }
            _ => Ok(()),
        };
        Self {
            site: StoredSite::new(site),
            closure: captured_values::for_model(site.run, closure),
            captured,
            guard: Rc::new(guard),
        }
    }

    /// Runs `body`, which calls the closure.
    pub fn record<T>(
        &self,
        body: impl FnOnce(Site, &FnPtr) -> Result<T>,
    ) -> nnscript_core::Result<T> {
        (self.guard)()?;
        self.site.enter(|site| {
            let result = body(site, &self.closure);
            // What the closure itself changes is no mistake.
            self.captured.replace(
                CapturedValues::of(site.run, &self.closure).without_loop_variables(site.run),
            );
            site.engine().guard(&self.guard)?;
            result
        })
    }

    /// As the value of an option.
    pub fn into_value(self) -> Value {
        binding::closure(move |parameters, arguments| {
            self.record(|site, closure| {
                let arguments = Vec::from_iter(arguments.into_iter().map(classes::plain));
                result_value(site, &site.invoke(closure, parameters, arguments)?, 0)
            })
        })
    }
}

/// What such a closure gave: strings, or tensors and at most two levels of arrays of them.
fn result_value(site: Site, result: &Dynamic, depth: usize) -> Result<Value> {
    if has_strings(result) {
        return classes::value(site, result, 0);
    }
    if let Ok(items) = result.as_array_ref()
        && depth < 2
        && (items.is_empty() || items.iter().any(is_tensor))
    {
        return items
            .iter()
            .map(|item| result_value(site, item, depth + 1))
            .collect::<Result<_>>()
            .map(Value::List);
    }
    Ok(Value::object(
        "a tensor",
        site.convert::<Tensor>(result, "what the closure gives")?,
    ))
}
