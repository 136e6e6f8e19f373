//! Scripts that run one after another and see each other's variables, as at a prompt.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use rhai::{AST, Dynamic, Module, Position, Scope};

use super::sources::Source;
use super::{Run, explain};
use crate::Error;
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::closure_cycles;

/// A run that takes its script piece by piece, from [`Runner::session`](crate::Runner::session).
///
/// Variables, functions and imports last from one piece to the next, even past an error. Dropping
/// the session ends the run, and frees all that the host has not kept.
///
/// ```
/// # struct Quiet;
/// # impl nnscript::Host for Quiet { fn print(&self, _: &str) {} }
/// let runner = nnscript::Runner::new(&nnscript_core::Engine::cpu(), Quiet);
/// let mut session = runner.session();
/// session.eval("first", "let total = arange(5).sum();")?;
/// assert_eq!(session.eval("second", "total.item() + 1")?.as_int(), Ok(11));
/// # Ok::<(), nnscript::Error>(())
/// ```
pub struct Session {
    run: Rc<Run>,
    scope: Scope<'static>,
    functions: AST,
    imports: BTreeMap<String, Rc<Module>>,
    /// The one that ran the last piece.
    interpreter: Option<Rc<rhai::Engine>>,
}

impl Session {
    pub(super) fn new(run: Rc<Run>) -> Self {
        Self {
            run,
            scope: Scope::new(),
            functions: AST::empty(),
            imports: BTreeMap::new(),
            interpreter: None,
        }
    }

    /// Gives a variable a value, such as a `Tensor`, a `Model` or one of the host's own types.
    pub fn set(&mut self, name: &str, value: impl Clone + 'static) {
        self.scope.push_dynamic(name, Dynamic::from(value));
        self.drop_shadowed();
    }

    /// The variables that there are, with their values.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &Dynamic)> {
        self.scope.iter_raw().map(|(name, _, value)| (name, value))
    }

    /// Runs `script`, which messages call `name`, with a fresh budget of operations. Gives the
    /// value of its last expression.
    pub fn eval(&mut self, name: &str, script: &str) -> Result<Dynamic, Error> {
        self.piece(name, None, Ok(script.to_owned()), false)
    }

    /// A value as a prompt would show it: as `print` does, but with strings in quotes.
    pub fn show(&self, mut value: Dynamic) -> String {
        let shown = self
            .interpreter
            .as_ref()
            .map(|rhai| rhai.eval_fn_call("to_debug", Some(&mut value), ()));
        shown
            .and_then(Result::ok)
            .unwrap_or_else(|| value.to_string())
    }

    /// `is_whole` says that no other piece will come to read the host's arguments.
    pub(super) fn piece(
        &mut self,
        name: &str,
        folder: Option<&Path>,
        text: Result<String>,
        is_whole: bool,
    ) -> Result<Dynamic, Error> {
        let run = Rc::clone(&self.run);
        let origin = run.begin();
        let outcome = match text.and_then(|text| run.add_source(name.to_owned(), folder, &text)) {
            Ok(source) => self.execute(&source, is_whole),
            Err(Fault::Raised(error)) => Err(Fault::Usage(error)),
            Err(fault) => Err(fault),
        };
        self.drop_shadowed();
        run.end(origin, outcome.is_err());
        let outcome =
            outcome.map_err(|fault| explain::report(&run, *run.throw(fault, Position::NONE)));
        closure_cycles::drop_unused_closures(&mut self.functions);
        run.settle();
        run.sources
            .borrow_mut()
            .forget_finished(self.variables().map(|(name, _)| name.to_owned()).collect());
        outcome
    }

    fn execute(&mut self, source: &Source, is_whole: bool) -> Result<Dynamic> {
        let run = &self.run;
        if !run.watch.limits.can_be_kept() {
            return Err(
                Fault::usage("the host set a heap limit, but nothing counts the heap")
                    .help("make nnscript::HeapMeter the program's #[global_allocator]"),
            );
        }
        let mut rhai = run.rhai();
        for (alias, module) in &self.imports {
            rhai.register_static_module(alias, Rc::clone(module));
        }
        let rhai = self.interpreter.insert(Rc::new(rhai));
        run.interpreter.replace(Rc::downgrade(rhai));

        let ast = self
            .functions
            .merge(&run.compile(rhai, source, &self.functions)?);
        self.functions = ast.clone_functions_only();
        // Where it is plain that nothing will read the arguments, say so before a long run, not
        // after.
        if is_whole
            && !["args", "import"]
                .iter()
                .any(|word| run.sources.borrow().mentions(word))
        {
            run.check_arguments_read()?;
        }
        let (value, imported) = run.imports.keeping(&ast, || {
            rhai.eval_ast_with_scope::<Dynamic>(&mut self.scope, &ast)
        });
        self.imports.extend(imported);
        let value = value?.flatten();
        if is_whole {
            run.check_arguments_read()?;
        }
        Ok(value)
    }

    /// Rhai reuses a variable's place only within one script.
    fn drop_shadowed(&mut self) {
        if self
            .variables()
            .map(|(name, _)| name)
            .collect::<BTreeSet<_>>()
            .len()
            < self.scope.len()
        {
            self.scope = self.scope.clone_visible();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.scope.clear();
        self.imports.clear();
        self.run.release();
    }
}
