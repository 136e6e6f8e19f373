//! The one way into Rhai for native functions: each sets the engine's origin first, and throws its
//! faults.

use std::any::TypeId;
use std::rc::Rc;

use rhai::{Dynamic, FuncRegistration, Module, NativeCallContext, RhaiFunc};

use super::call::Site;
use crate::fault::{Fault, Result};
use crate::runner::Run;

/// More than any function takes, so that even too many arguments get the function's usage.
pub(super) const MAX_ARGUMENTS: usize = 7;

/// For a method that passes its arguments on to a closure, with the receiver.
pub(super) const MAX_VARIADIC_ARGUMENTS: usize = 13;

pub(crate) struct Natives<'a> {
    run: &'a Rc<Run>,
    pub module: Module,
}

/// Whether Rhai lends a function the first argument itself. After such a call on `t[0]`, it writes
/// the row back.
#[derive(Clone, Copy)]
enum Receiver {
    Copied,
    Lent,
}

impl<'a> Natives<'a> {
    pub fn new(run: &'a Rc<Run>) -> Self {
        Self {
            run,
            module: Module::new(),
        }
    }

    /// Adds a function that takes its arguments by value.
    pub fn add(
        &mut self,
        name: &str,
        types: &[TypeId],
        body: impl Fn(Site, Vec<Dynamic>) -> Result<Dynamic> + 'static,
    ) {
        let function = self.by_value(body);
        self.insert(name, types, function);
    }

    /// Adds a function that borrows its arguments. Before it changes the first, it must call
    /// [`ensure_writable`].
    pub fn add_borrowing(
        &mut self,
        name: &str,
        types: &[TypeId],
        body: impl Fn(Site, &mut [&mut Dynamic]) -> Result<Dynamic> + 'static,
    ) {
        let function = self.wrap(Receiver::Lent, body);
        self.insert(name, types, function);
    }

    /// Rhai prefers its own, exactly typed functions to these, so `abs(-1)` and `[2, 1].sort()`
    /// still work.
    pub fn add_for_any_arguments(
        &mut self,
        name: &str,
        body: impl Fn(Site, Vec<Dynamic>) -> Result<Dynamic> + 'static,
    ) {
        self.add_for_up_to(MAX_ARGUMENTS, name, body);
    }

    /// The same for at most `most` arguments.
    pub fn add_for_up_to(
        &mut self,
        most: usize,
        name: &str,
        body: impl Fn(Site, Vec<Dynamic>) -> Result<Dynamic> + 'static,
    ) {
        let function = self.by_value(body);
        let types = vec![TypeId::of::<Dynamic>(); most];
        // Rhai's `take(x)` is the one that is not exactly typed.
        for count in (0..=most).filter(|&count| (name, count) != ("take", 1)) {
            self.insert(name, &types[..count], function.clone());
        }
    }

    fn by_value(&self, body: impl Fn(Site, Vec<Dynamic>) -> Result<Dynamic> + 'static) -> RhaiFunc {
        self.wrap(Receiver::Copied, move |site, arguments| {
            // Rhai may use the first argument again, further along a chain.
            let (first, rest) = arguments.split_at_mut(arguments.len().min(1));
            let first = first.iter().map(|value| value.flatten_clone());
            body(
                site,
                first
                    .chain(rest.iter_mut().map(|value| value.take().flatten()))
                    .collect(),
            )
        })
    }

    fn wrap(
        &self,
        receiver: Receiver,
        body: impl Fn(Site, &mut [&mut Dynamic]) -> Result<Dynamic> + 'static,
    ) -> RhaiFunc {
        let run = Rc::clone(self.run);
        let func = Rc::new(
            move |context: Option<NativeCallContext>, arguments: &mut [&mut Dynamic]| {
                let context = context.expect("registered with a context");
                let position = context.call_position();
                run.set_origin(position);
                let result = body(
                    Site {
                        run: &run,
                        context: &context,
                    },
                    arguments,
                );
                run.relay
                    .receive(result)
                    .map_err(|fault| run.throw(fault, position))
            },
        );
        let has_context = true;
        let is_pure = true;
        let is_volatile = true;
        match receiver {
            Receiver::Copied => RhaiFunc::Pure {
                func,
                has_context,
                is_pure,
                is_volatile,
            },
            Receiver::Lent => RhaiFunc::Method {
                func,
                has_context,
                is_pure,
                is_volatile,
            },
        }
    }

    fn insert(&mut self, name: &str, types: &[TypeId], function: RhaiFunc) {
        FuncRegistration::new(name).set_into_module_raw(&mut self.module, types, function);
    }
}

pub(crate) fn ensure_writable(value: &Dynamic) -> Result<()> {
    if value.is_read_only() {
        Err(Fault::argument("a constant cannot be changed").help("declare it with let"))
    } else {
        Ok(())
    }
}
