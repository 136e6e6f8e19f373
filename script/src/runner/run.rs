//! What one run's native functions share, and the Rhai engine that calls them.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use nnscript_core::{Engine, ErrorKind, Origin};
use nnscript_engine::ext::Bytes;
use nnscript_engine::ext::EngineExt;
use nnscript_io::names;
use rhai::ScriptFuncDef;
use rhai::{AST, Dynamic, EvalAltResult, INT, Map, NativeCallContext, OptimizationLevel, Position};

use super::imports::{Imports, Resolver};
use super::limits::Watch;
use super::sources::{Source, Sources};
use super::{MAX_CALL_DEPTH, Runner, explain};
use crate::bindings::custom::LayerFrame;
use crate::bindings::{Backups, Registry, ScriptEnd};
use crate::fault::{Fault, Relay, Result};
use crate::rhai_workarounds::CLOSURE_PREFIX;
use crate::rhai_workarounds::INDEXER;
use crate::rhai_workarounds::closure_cycles::Captures;
use crate::rhai_workarounds::source_rewriting::Tokens;
use crate::rhai_workarounds::{comparisons, large_allocations};
use crate::{Host, Hub};

/// Found by name, since a closure could not capture a constant of a Rhai module.
const CONSTANTS: [(&str, f64); 2] = [("inf", f64::INFINITY), ("nan", f64::NAN)];

pub(crate) struct Run {
    pub engine: Engine,
    pub host: Rc<dyn Host>,
    /// The main script's folder, empty for where relative paths start.
    pub folder: PathBuf,
    pub registry: Registry,
    pub relay: Relay,
    pub trial: RefCell<Option<crate::search::Running>>,
    pub backups: RefCell<Backups>,
    /// The closures of custom layers that are running, the innermost last.
    pub layer_frames: RefCell<Vec<LayerFrame>>,
    settings: Runner,
    arguments_read: Cell<bool>,
    is_running: Cell<bool>,
    captures: RefCell<Captures>,
    tokens: Tokens,
    pub(super) watch: Rc<Watch>,
    pub(super) sources: RefCell<Sources>,
    pub(super) imports: Imports,
    /// Weak, since its functions hold the run.
    pub(super) interpreter: RefCell<Weak<rhai::Engine>>,
}

impl Run {
    pub(super) fn new(runner: &Runner, folder: Option<&Path>) -> Rc<Self> {
        Rc::new(Self {
            engine: runner.engine.clone(),
            host: Rc::clone(&runner.host),
            folder: folder.map(Path::to_owned).unwrap_or_default(),
            registry: Registry::new(),
            relay: Relay::default(),
            trial: RefCell::default(),
            backups: RefCell::new(Backups::new(runner.engine.seed())),
            layer_frames: RefCell::default(),
            settings: runner.clone(),
            arguments_read: Cell::new(false),
            is_running: Cell::new(false),
            captures: RefCell::default(),
            tokens: Tokens::default(),
            watch: Rc::new(Watch::new(runner.limits, Rc::clone(&runner.host))),
            sources: RefCell::default(),
            imports: Imports::default(),
            interpreter: RefCell::default(),
        })
    }

    /// Takes the engine over from the host, whose origin it gives.
    pub(super) fn begin(&self) -> Origin {
        self.watch.start();
        self.is_running.set(true);
        // The host may well hold the engine.
        let watch = Rc::downgrade(&self.watch);
        self.engine
            .set_interrupt(move || watch.upgrade().is_some_and(|watch| watch.tick()));
        let host = Rc::downgrade(&self.host);
        self.engine.on_warning(move |text| {
            if let Some(host) = host.upgrade() {
                host.warn(&names::printable(text));
            }
        });
        self.engine.origin()
    }

    pub(super) fn end(&self, origin: Origin, has_failed: bool) {
        let end = match (has_failed, self.watch.stop()) {
            (false, _) => ScriptEnd::Success,
            (true, None) => ScriptEnd::Error,
            (true, Some(_)) => ScriptEnd::Stopped,
        };
        self.backups.borrow_mut().end_script(self, end);
        self.is_running.set(false);
        self.engine.set_interrupt(|| false);
        self.engine.on_warning(|_| {});
        self.engine.set_origin(origin);
    }

    /// Whether script code can be called, which it cannot once the host has the engine back.
    pub fn is_running(&self) -> bool {
        self.is_running.get()
    }

    /// The path to use for one that came from the script or its data, if the host has granted it.
    pub fn admit(&self, path: impl AsRef<Path>) -> nnscript_core::Result<PathBuf> {
        self.settings.files.admit(path.as_ref())
    }

    pub fn hub(&self) -> Option<&dyn Hub> {
        self.settings.hub.as_deref()
    }

    /// Puts cancellation off while the guard lives, for half a minute at most, so that a backup can
    /// be left.
    pub fn defer_cancellation(&self) -> impl Drop + use<> {
        self.watch.defer_cancellation()
    }

    /// Whether allocating `bytes` would take the run past its heap limit. If so, the run is
    /// stopped.
    pub fn refuses_allocation(&self, bytes: usize) -> bool {
        self.watch.refuses(bytes)
    }

    /// Counts one operation, and fails if the run has been cancelled or is past a limit.
    pub fn tick(&self) -> Result<()> {
        if self.watch.tick() {
            Err(Fault::new(ErrorKind::Interrupted, "interrupted"))
        } else {
            Ok(())
        }
    }

    /// Notes that `context` is being kept, perhaps by one of the very constants that it holds. Its
    /// position has a meaning for as long as the file that is returned is kept too.
    pub fn note_stored_context(&self, context: &NativeCallContext) -> Option<Rc<Source>> {
        if let Some(constants) = &context.global_runtime_state().constants {
            self.captures.borrow_mut().adopt_constants(constants);
        }
        self.sources
            .borrow()
            .locate(context.call_position())
            .map(|(source, _)| Rc::clone(source))
    }

    #[allow(deprecated, reason = "Rhai marks its volatile API so")]
    pub(super) fn rhai(self: &Rc<Self>) -> rhai::Engine {
        let mut rhai = rhai::Engine::new();
        let depth = self.watch.limits.expression_depth();
        for register in self.settings.extensions.iter() {
            register(&mut rhai);
        }
        rhai.set_max_call_levels(MAX_CALL_DEPTH)
            .set_max_expr_depths(depth, depth)
            .set_fail_on_invalid_map_property(true)
            // `Full` would bake tensors into the syntax tree.
            .set_optimization_level(OptimizationLevel::Simple)
            // A cache that fills round by round looks like a leak.
            .set_max_strings_interned(0)
            // Code in a string has no file and line to be blamed at.
            .disable_symbol("eval")
            .set_module_resolver(Resolver(Rc::clone(self)));
        self.tokens.install(&mut rhai);
        self.registry.install(self, &mut rhai);
        large_allocations::install(self, &mut rhai);
        comparisons::install(&mut rhai);

        let host = Rc::clone(&self.host);
        rhai.on_print(move |text| host.print(text));
        let host = Rc::clone(&self.host);
        rhai.on_debug(move |text, _, _| host.print(text));
        let watch = Rc::clone(&self.watch);
        rhai.on_progress(move |_| watch.tick().then_some(Dynamic::UNIT));
        let run = Rc::clone(self);
        rhai.on_var(move |name, _, mut context| {
            run.captures.borrow_mut().adopt(context.scope_mut(), name);
            let constant = CONSTANTS
                .iter()
                .find(|(known, _)| *known == name && !context.scope().contains(name));
            Ok(constant.map(|&(_, value)| value.into()))
        });
        let run = Rc::clone(self);
        rhai.on_missing_function(move |name, arguments, is_method, mut context| {
            if name.starts_with(CLOSURE_PREFIX) {
                return run
                    .imports
                    .call_closure(&mut context, name, arguments, is_method);
            }
            Ok(None)
        });
        rhai
    }

    pub(super) fn add_source(
        &self,
        name: String,
        folder: Option<&Path>,
        text: &str,
    ) -> Result<Rc<Source>> {
        self.sources
            .borrow_mut()
            .add(name, folder.map(Path::to_owned).unwrap_or_default(), text)
    }

    /// `earlier` has the functions and closures of a session's earlier pieces.
    pub(super) fn compile(
        &self,
        rhai: &rhai::Engine,
        source: &Source,
        earlier: &AST,
    ) -> Result<AST> {
        let parsed = source.compile(rhai, &self.tokens, earlier);
        let depth = self.watch.limits.expression_depth();
        Ok(parsed.map_err(|error| self.throw(explain::syntax(&error, depth), error.position()))?)
    }

    pub(super) fn check_arguments_read(&self) -> Result<()> {
        match self.settings.arguments.first() {
            Some((name, _)) if !self.arguments_read.get() => Err(Fault::usage(format!(
                "the script takes no arguments, but was given {name}"
            ))
            .help(format!(
                "read it in the script with args(#{{ {name}: .. }})"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn release(&self) {
        self.imports.release();
        let held = self.engine.memory().bytes;
        let report = self.engine.memory_report();
        self.captures.borrow_mut().release();
        if let freed @ 1.. = held.saturating_sub(self.engine.memory().bytes) {
            let holders = report.split_once('\n').map_or("", |(_, table)| table);
            self.warn(&format!(
                "closure cycles held {} until the script ended\n{holders}\n\
                 help: a value that stores a closure which captures it is never freed by Rhai; use \
                 `this` instead",
                Bytes(freed)
            ));
        }
    }

    pub fn interpreter(&self) -> Rc<rhai::Engine> {
        self.interpreter
            .borrow()
            .upgrade()
            .expect("native code is only ever called by the interpreter")
    }

    /// The names and values from the host.
    pub fn arguments(&self) -> &[(String, String)] {
        self.arguments_read.set(true);
        &self.settings.arguments
    }

    pub fn warn(&self, text: &str) {
        self.host.warn(&names::printable(text));
    }

    /// Drops bookkeeping that is out of date, so that a reading of the heap shows only the script.
    pub fn settle(&self) {
        self.captures.borrow_mut().sweep();
    }

    /// `value` in a cell, so that a closure which is given it changes the original.
    pub fn share(&self, value: Dynamic) -> Dynamic {
        self.captures.borrow_mut().share(value)
    }

    /// The cell that a closure's captured `value` is in.
    pub fn captured_cell(&self, value: &Dynamic) -> Option<Rc<RefCell<Dynamic>>> {
        self.captures.borrow().cell_of(value)
    }

    /// The script's functions or closures of this name.
    pub fn functions_named(&self, name: &str) -> Vec<Rc<ScriptFuncDef>> {
        self.sources
            .borrow()
            .functions()
            .filter(|function| function.name == name)
            .collect()
    }

    /// Whether a variable of this name can only be changed by a `for`.
    pub fn is_loop_variable(&self, name: &str) -> bool {
        self.sources.borrow().is_loop_variable(name)
    }

    /// Tags the tensors made from now on with this place.
    pub fn set_origin(&self, position: Position) {
        if let Some((source, line)) = self.sources.borrow().locate(position) {
            self.engine.set_origin(Origin {
                file: source.id(&self.engine),
                line: line as u32,
            });
        }
    }

    /// Whether the value of the getter at `position` goes straight to one of these native
    /// functions.
    pub fn calls_next(&self, position: Position, natives: &[&str]) -> bool {
        let sources = self.sources.borrow();
        let Some(next) = sources
            .next_call(position)
            .filter(|next| natives.contains(next))
        else {
            return false;
        };
        // A script's own method of that name would be called instead.
        next == INDEXER || sources.functions().all(|function| function.name != next)
    }

    /// What the host would be told of `error`.
    pub fn explain(&self, error: EvalAltResult) -> crate::Error {
        explain::report(self, error)
    }

    /// Turns a fault into what Rhai unwinds with.
    pub fn throw(&self, fault: Fault, position: Position) -> Box<EvalAltResult> {
        Box::new(match fault {
            Fault::Thrown(error) => return error,
            Fault::Usage(error) => {
                EvalAltResult::ErrorTerminated(error.to_string().into(), position)
            }
            Fault::Raised(error) if error.kind() == ErrorKind::Interrupted => {
                EvalAltResult::ErrorTerminated(Dynamic::UNIT, position)
            }
            Fault::Raised(error) => {
                let mut caught = Map::new();
                caught.insert("kind".into(), error.kind().name().into());
                caught.insert("message".into(), error.to_string().into());
                let sources = self.sources.borrow();
                let place = sources.locate(position);
                caught.insert(
                    "file".into(),
                    place.map_or(Dynamic::UNIT, |(source, _)| (&source.name).into()),
                );
                caught.insert(
                    "line".into(),
                    place.map_or(Dynamic::UNIT, |(_, line)| (line as INT).into()),
                );
                EvalAltResult::ErrorRuntime(caught.into(), position)
            }
        })
    }
}
