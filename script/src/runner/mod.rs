//! Runs one script from start to end, on a Rhai engine of its own, and frees all that it made.

mod explain;
mod files;
mod imports;
mod limits;
mod run;
mod session;
mod sources;
mod variables;

use std::path::Path;
use std::rc::Rc;

use nnscript_core::Engine;
use nnscript_io::formats;
use rhai::{Dynamic, Map};

pub use self::files::Files;
use self::limits::Limits;
pub(crate) use self::run::Run;
pub use self::session::Session;
pub(crate) use self::sources::Source;
use crate::fault::Result;
use crate::{Error, Host, Hub};

const MAX_SCRIPT_BYTES: u64 = 16_000_000;
// Rhai's own limit differs between debug and release builds.
const MAX_CALL_DEPTH: usize = 512;

type Extension = dyn Fn(&mut rhai::Engine);

/// Runs scripts on an engine. They share its memory limit and its random numbers, and nothing else.
///
/// Tensors and models pass both ways, and the host can add functions of its own:
///
/// ```
/// # use nnscript::{Runner, rhai::{Dynamic, Map}};
/// # use nnscript_core::prelude::*;
/// # struct Quiet;
/// # impl nnscript::Host for Quiet { fn print(&self, _: &str) {} }
/// let engine = Engine::cpu();
/// let runner = Runner::new(&engine, Quiet).operation_limit(10_000).extend(|rhai| {
///     rhai.register_fn("tax_rate", || 0.25);
/// });
/// let inputs = Map::from([("prices".into(), Dynamic::from(engine.tensor([2], &[4.0f32, 8.0])?))]);
/// let taxes = runner.eval("taxes", "prices * tax_rate()", inputs)?.cast::<Tensor>();
/// assert_eq!(taxes.to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Runner {
    pub(crate) engine: Engine,
    pub(crate) host: Rc<dyn Host>,
    arguments: Vec<(String, String)>,
    files: Files,
    limits: Limits,
    hub: Option<Rc<dyn Hub>>,
    extensions: Vec<Rc<Extension>>,
}

impl Runner {
    /// A [stack size](Self::stack_size) that leaves room for the deepest calls and values. Only the
    /// part that is used takes memory.
    pub const STACK_BYTES: usize = 256 << 20;

    /// A runner that reports to `host`, and whose scripts may touch no file.
    ///
    /// A run takes the place of any [interrupt](Engine::set_interrupt) and [warning
    /// handler](Engine::on_warning) that the engine had.
    pub fn new(engine: &Engine, host: impl Host + 'static) -> Self {
        Self {
            engine: engine.clone(),
            host: Rc::new(host),
            arguments: Vec::new(),
            files: Files::default(),
            limits: Limits::default(),
            hub: None,
            extensions: Vec::new(),
        }
    }

    /// Sets the names and values that override the defaults which a script gives to `args`.
    #[must_use]
    pub fn arguments(mut self, arguments: impl IntoIterator<Item = (String, String)>) -> Self {
        self.arguments = arguments.into_iter().collect();
        self
    }

    /// Lets scripts read, write and import these files.
    #[must_use]
    pub fn files(mut self, files: Files) -> Self {
        self.files = files;
        self
    }

    /// Lets scripts name pretrained models, whose files `hub` finds. They need no [grant](Self::files) for those.
    #[must_use]
    pub fn hub(mut self, hub: impl Hub + 'static) -> Self {
        self.hub = Some(Rc::new(hub));
        self
    }

    /// Ends a script after this many operations. An operation is about one expression, or one batch
    /// of a model's work, so this bounds steps and not time: for a deadline,
    /// [cancel](Host::is_cancelled).
    #[must_use]
    pub fn operation_limit(mut self, operations: u64) -> Self {
        self.limits.operations = Some(operations);
        self
    }

    /// Ends a run once it holds this much of the heap: arrays, strings and tensors on the CPU
    /// alike, and about 1 MB for the interpreter. It is checked between operations, so the last may
    /// overshoot.
    ///
    /// The program's allocator must be a [`HeapMeter`](crate::HeapMeter), or every run fails and
    /// says so.
    #[must_use]
    pub fn heap_limit(mut self, bytes: usize) -> Self {
        self.limits.heap_bytes = Some(bytes);
        self
    }

    /// Says how much stack the calling thread has; by default 1 MiB. Recursion and nesting that
    /// would not fit are errors.
    #[must_use]
    pub fn stack_size(mut self, bytes: usize) -> Self {
        self.limits.stack_bytes = bytes;
        self
    }

    /// Has `register` add the host's own functions and types to each run's Rhai engine. The
    /// engine's limits, module resolver and `on_` hooks are the runner's, and are set afterwards.
    #[must_use]
    pub fn extend(mut self, register: impl Fn(&mut rhai::Engine) + 'static) -> Self {
        self.extensions.push(Rc::new(register));
        self
    }

    /// Runs the script in a file. This is the host's own choice of file, so it needs no
    /// [grant](Self::files).
    pub fn run_file(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        // Within a granted folder, a relative path would no longer start at the working directory.
        let whole = std::path::absolute(path)
            .ok()
            .filter(|_| matches!(self.files, Files::Within(_)));
        let folder = whole.as_deref().unwrap_or(path).parent();
        let mut session = Session::new(Run::new(self, folder));
        session
            .piece(&path.display().to_string(), folder, read_script(path), true)
            .map(drop)
    }

    /// Runs `script`, which messages call `name`.
    pub fn run(&self, name: &str, script: &str) -> Result<(), Error> {
        let mut session = self.session();
        session
            .piece(name, None, Ok(script.to_owned()), true)
            .map(drop)
    }

    /// Runs `script` with `variables`, and gives the value of its last expression. All else that it
    /// made is freed, and so are the variables that a closure in that value had captured.
    pub fn eval(&self, name: &str, script: &str, variables: Map) -> Result<Dynamic, Error> {
        let mut session = self.session();
        for (name, value) in variables {
            session.set(&name, value);
        }
        session.piece(name, None, Ok(script.to_owned()), true)
    }

    /// Starts a run that takes its script piece by piece.
    pub fn session(&self) -> Session {
        Session::new(Run::new(self, None))
    }
}

fn read_script(path: &Path) -> Result<String> {
    Ok(formats::read_text(path, MAX_SCRIPT_BYTES)?)
}
