//! Runs one script from start to end, on a Rhai engine of its own, and frees all that it made.

mod captures;
mod explain;
mod imports;
mod sources;
mod unlock;

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use nnscript_core::{Bytes, Engine, ErrorKind, Origin};
use rhai::{AST, Dynamic, EvalAltResult, INT, Map, OptimizationLevel, Position};

use self::captures::Captures;
use self::imports::{Imports, Resolver};
use self::sources::{Source, Sources};
use self::unlock::Tokens;
use crate::bindings::Registry;
use crate::fault::{Fault, Relay, Result};
use crate::{Cause, Error, Host, formats, names};

/// How the names that Rhai gives to closures begin.
pub(crate) const CLOSURE_PREFIX: &str = "anon$";

/// Found by name, since a closure could not capture a constant of a Rhai module.
const CONSTANTS: [(&str, f64); 2] = [("inf", f64::INFINITY), ("nan", f64::NAN)];

const MAX_SCRIPT_BYTES: u64 = 16_000_000;
// Rhai's own limits differ between debug and release builds.
const MAX_CALL_DEPTH: usize = 512;
const MAX_EXPRESSION_DEPTH: usize = 256;

/// Runs scripts on an engine. They share its memory limit and its random numbers, and nothing else.
pub struct Runner {
    engine: Engine,
    host: Rc<dyn Host>,
    arguments: Vec<(String, String)>,
}

impl Runner {
    /// The stack on which a script's deepest recursion is an error rather than a crash. Only the part that
    /// is used takes memory.
    pub const STACK_BYTES: usize = 256 << 20;

    /// A runner that reports to `host`. It also has the engine ask `host` whether to stop.
    pub fn new(engine: &Engine, host: impl Host + 'static) -> Self {
        let host: Rc<dyn Host> = Rc::new(host);
        // The host may well hold the engine.
        let weak_host = Rc::downgrade(&host);
        engine.set_interrupt(move || weak_host.upgrade().is_some_and(|host| host.is_cancelled()));
        Self { engine: engine.clone(), host, arguments: Vec::new() }
    }

    /// Sets the names and values that override the defaults which a script gives to `args`.
    #[must_use]
    pub fn arguments(mut self, arguments: impl IntoIterator<Item = (String, String)>) -> Self {
        self.arguments = arguments.into_iter().collect();
        self
    }

    /// Runs the script in a file.
    pub fn run_file(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        self.run_with(path.display().to_string(), path.parent(), read_script(path))
    }

    /// Runs `script`, which messages call `name`. Its imports are relative to the working directory.
    pub fn run(&self, name: &str, script: &str) -> Result<(), Error> {
        self.run_with(name.to_owned(), None, Ok(script.to_owned()))
    }

    /// Prints what is in a saved model's file.
    pub fn inspect(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        match formats::model::load(path.as_ref(), &self.engine).and_then(|stored| stored.describe()) {
            Ok(text) => self.host.print(&text),
            Err(fault) => {
                return Err(Error { cause: Cause::Script, message: fault.to_string(), places: Vec::new() });
            }
        }
        Ok(())
    }

    fn run_with(&self, name: String, folder: Option<&Path>, text: Result<String>) -> Result<(), Error> {
        let run = Rc::new(Run {
            engine: self.engine.clone(),
            host: Rc::clone(&self.host),
            arguments: self.arguments.clone(),
            arguments_read: Cell::new(false),
            folder: folder.map(Path::to_owned).unwrap_or_default(),
            registry: Registry::new(),
            relay: Relay::default(),
            sources: RefCell::default(),
            captures: RefCell::default(),
            imports: Imports::default(),
            tokens: Tokens::default(),
            interpreter: RefCell::default(),
        });
        let origin = self.engine.origin();
        let outcome = match text.and_then(|text| run.add_source(name, folder, &text)) {
            Ok(source) => run.execute(&source),
            Err(Fault::Raised(error)) => Err(Fault::Usage(error)),
            Err(fault) => Err(fault),
        };
        let outcome = outcome.map_err(|fault| explain::report(&run, *run.throw(fault, Position::NONE)));
        run.release();
        self.engine.set_origin(origin);
        outcome
    }
}

/// What one run's native functions share.
pub(crate) struct Run {
    pub engine: Engine,
    pub host: Rc<dyn Host>,
    /// The main script's folder, empty for the working directory.
    pub folder: PathBuf,
    pub registry: Registry,
    pub relay: Relay,
    arguments: Vec<(String, String)>,
    arguments_read: Cell<bool>,
    sources: RefCell<Sources>,
    captures: RefCell<Captures>,
    imports: Imports,
    tokens: Tokens,
    /// Weak, since its functions hold the run.
    interpreter: RefCell<Weak<rhai::Engine>>,
}

impl Run {
    fn execute(self: &Rc<Self>, source: &Source) -> Result<()> {
        let rhai = Rc::new(self.rhai());
        self.interpreter.replace(Rc::downgrade(&rhai));
        let ast = self.compile(&rhai, source)?;
        // Where it is plain that nothing will read the arguments, say so before a long run, not after.
        if !["args", "import"].iter().any(|word| self.sources.borrow().mentions(word)) {
            self.check_arguments_read()?;
        }
        rhai.run_ast(&ast)?;
        self.check_arguments_read()
    }

    #[allow(deprecated, reason = "Rhai marks its volatile API so")]
    fn rhai(self: &Rc<Self>) -> rhai::Engine {
        let mut rhai = rhai::Engine::new();
        rhai.set_max_call_levels(MAX_CALL_DEPTH)
            .set_max_expr_depths(MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_DEPTH)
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

        let host = Rc::clone(&self.host);
        rhai.on_print(move |text| host.print(text));
        let host = Rc::clone(&self.host);
        rhai.on_debug(move |text, _, _| host.print(text));
        let host = Rc::clone(&self.host);
        rhai.on_progress(move |_| host.is_cancelled().then_some(Dynamic::UNIT));
        let run = Rc::clone(self);
        rhai.on_var(move |name, _, mut context| {
            run.captures.borrow_mut().adopt(context.scope_mut(), name);
            let constant =
                CONSTANTS.iter().find(|(known, _)| *known == name && !context.scope().contains(name));
            Ok(constant.map(|&(_, value)| value.into()))
        });
        let run = Rc::clone(self);
        rhai.on_missing_function(move |name, arguments, is_method, mut context| {
            if name.starts_with(CLOSURE_PREFIX) {
                return run.imports.call_closure(&mut context, name, arguments, is_method);
            }
            Ok(None)
        });
        rhai
    }

    fn add_source(&self, name: String, folder: Option<&Path>, text: &str) -> Result<Rc<Source>> {
        let (id, folder) = (self.engine.file_id(&name), folder.map(Path::to_owned).unwrap_or_default());
        self.sources.borrow_mut().add(name, folder, id, text)
    }

    fn compile(&self, rhai: &rhai::Engine, source: &Source) -> Result<AST> {
        let parsed = source.compile(rhai, &self.tokens);
        Ok(parsed.map_err(|error| self.throw(explain::syntax(&error), error.position()))?)
    }

    fn check_arguments_read(&self) -> Result<()> {
        match self.arguments.first() {
            Some((name, _)) if !self.arguments_read.get() => {
                Err(Fault::usage(format!("the script takes no arguments, but was given {name}"))
                    .help(format!("read it in the script with args(#{{ {name}: .. }})")))
            }
            _ => Ok(()),
        }
    }

    fn release(&self) {
        self.imports.release();
        let (held, report) = (self.engine.memory().bytes, self.engine.memory_report());
        self.captures.borrow_mut().release();
        if let freed @ 1.. = held.saturating_sub(self.engine.memory().bytes) {
            let holders = report.split_once('\n').map_or("", |(_, table)| table);
            self.warn(&format!(
                "closure cycles held {} until the script ended\n{holders}\n\
                 help: a value that stores a closure which captures it is never freed by Rhai; use `this` instead",
                Bytes(freed)
            ));
        }
    }

    pub fn interpreter(&self) -> Rc<rhai::Engine> {
        self.interpreter.borrow().upgrade().expect("native code is only ever called by the interpreter")
    }

    /// The names and values from the host.
    pub fn arguments(&self) -> &[(String, String)] {
        self.arguments_read.set(true);
        &self.arguments
    }

    pub fn warn(&self, text: &str) {
        self.host.warn(&names::printable(text));
    }

    /// Drops bookkeeping that is out of date, so that a reading of the heap shows only the script.
    pub fn settle(&self) {
        self.captures.borrow_mut().sweep();
    }

    /// Tags the tensors made from now on with this place.
    pub fn set_origin(&self, position: Position) {
        if let Some((source, line)) = self.sources.borrow().locate(position) {
            self.engine.set_origin(Origin { file: source.id, line: line as u32 });
        }
    }

    /// Turns a fault into what Rhai unwinds with.
    pub fn throw(&self, fault: Fault, position: Position) -> Box<EvalAltResult> {
        Box::new(match fault {
            Fault::Thrown(error) => return error,
            Fault::Usage(error) => EvalAltResult::ErrorTerminated(error.to_string().into(), position),
            Fault::Raised(error) if error.kind() == ErrorKind::Interrupted => {
                EvalAltResult::ErrorTerminated(Dynamic::UNIT, position)
            }
            Fault::Raised(error) => {
                let mut caught = Map::new();
                caught.insert("kind".into(), error.kind().name().into());
                caught.insert("message".into(), error.to_string().into());
                let sources = self.sources.borrow();
                let place = sources.locate(position);
                caught
                    .insert("file".into(), place.map_or(Dynamic::UNIT, |(source, _)| (&source.name).into()));
                caught.insert("line".into(), place.map_or(Dynamic::UNIT, |(_, line)| (line as INT).into()));
                EvalAltResult::ErrorRuntime(caught.into(), position)
            }
        })
    }
}

fn read_script(path: &Path) -> Result<String> {
    formats::read_text(path, MAX_SCRIPT_BYTES)
}
