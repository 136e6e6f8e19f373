//! Keeps the context of a call, so that a script's closure can be called after that call has
//! returned.

use std::rc::Rc;

use nnscript_core::{Error, ErrorKind};

use crate::bindings::calls::call::Site;
use crate::fault::Result;
use crate::runner::{Run, Source};

/// A [`Site`] that borrows nothing, for a closure that the engine takes ownership of.
#[allow(deprecated, reason = "Rhai marks its volatile API so")]
pub(crate) struct StoredSite {
    run: Rc<Run>,
    rhai: Rc<rhai::Engine>,
    context: rhai::NativeCallContextStore,
    _source: Option<Rc<Source>>,
}

#[allow(deprecated, reason = "Rhai marks its volatile API so")]
impl StoredSite {
    pub fn new(Site { run, context }: Site) -> Self {
        let source = run.note_stored_context(context);
        Self {
            run: Rc::clone(run),
            rhai: run.interpreter(),
            context: context.store_data(),
            _source: source,
        }
    }

    /// Runs `body` on the engine's behalf.
    pub fn enter<T>(&self, body: impl FnOnce(Site) -> Result<T>) -> nnscript_core::Result<T> {
        if !self.run.is_running() {
            let message = "this needs a closure from a script that is no longer running";
            return Err(Error::new(ErrorKind::Argument, message).with_help(
                "have the script use the model once, which records its custom layers and losses",
            ));
        }
        let origin = self.run.engine.origin();
        let result = body(Site {
            run: &self.run,
            context: &self.context.create_context(&self.rhai),
        });
        self.run.engine.set_origin(origin);
        self.run.relay.send(result)
    }
}
