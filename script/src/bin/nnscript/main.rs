//! The `nnscript` command: runs a script, and says how much memory it took.

mod allocator;
mod device;
mod free_memory;
mod job;
mod options;
mod process;
mod repl;
mod starter;
mod terminal;

use std::io::{self, Read};
use std::process::ExitCode;

use nnscript::command::{self, Profile, manual};
use nnscript::{Cause, Files, HuggingFaceHub, Runner};
use nnscript_core::Engine;
use nnscript_engine::ext::Bytes;

use crate::options::{Options, Script, Task};
use crate::terminal::{Terminal, say, tell};

const EXIT_FAILED: u8 = 1;
const EXIT_BAD_USAGE: u8 = 2;
const EXIT_INTERRUPTED: u8 = 130;
const MAX_PIPED_BYTES: u64 = 16_000_000;

fn main() -> ExitCode {
    allocator::configure();
    let options = options::parse();
    terminal::catch_ctrl_c();
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !nnscript_io::formats::parquet::is_catching_panics() {
            report(panic);
        }
    }));
    // The main thread's stack is whatever the system gives it.
    match std::thread::Builder::new()
        .stack_size(Runner::STACK_BYTES)
        .spawn(|| perform(options))
    {
        Ok(script) => script
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(error) => fail(
            EXIT_FAILED,
            format_args!("cannot start the script's thread: {error}"),
        ),
    }
}

fn fail(status: u8, why: impl std::fmt::Display) -> ExitCode {
    job::fail(status, format_args!("error: {why}"))
}

/// How a run ended badly.
struct Failure {
    status: u8,
    text: String,
}

impl Failure {
    fn new(status: u8, why: impl std::fmt::Display) -> Self {
        Self {
            status,
            text: format!("error: {why}"),
        }
    }
}

impl From<nnscript::Error> for Failure {
    fn from(error: nnscript::Error) -> Self {
        let status = match error.cause() {
            Cause::Usage => EXIT_BAD_USAGE,
            Cause::Cancelled => EXIT_INTERRUPTED,
            _ => EXIT_FAILED,
        };
        Self {
            status,
            text: error.to_string(),
        }
    }
}

fn perform(options: Options) -> ExitCode {
    allocator::recycle_on_this_thread();
    let answer = match &options.task {
        Task::Run(script) => return with_runner(&options, |runner| run(runner, script)),
        Task::Inspect(path) => {
            return with_runner(&options, |runner| Ok(command::inspect(runner, path)?));
        }
        Task::New(folder) => starter::write(folder),
        Task::Doc(name) => name
            .as_deref()
            .map_or_else(|| Ok(manual::contents()), manual::look_up),
        Task::Definitions => Ok(manual::definitions()),
        Task::Completions(shell) => {
            let mut text = Vec::new();
            clap_complete::generate(*shell, &mut options::command(), "nnscript", &mut text);
            Ok(String::from_utf8_lossy(&text).into_owned())
        }
    };
    match answer {
        Ok(text) => say(text.trim_end()),
        Err(why) => return fail(EXIT_FAILED, why),
    }
    ExitCode::SUCCESS
}

fn with_runner(options: &Options, work: impl FnOnce(&Runner) -> Result<(), Failure>) -> ExitCode {
    if let Err(why) = job::join() {
        return fail(EXIT_BAD_USAGE, why);
    }
    let quiet = options.quiet || !job::is_first();
    let engine = match options
        .device
        .open(options.threads.or_else(job::threads), quiet)
    {
        Ok(engine) => engine,
        Err(error) => return fail(EXIT_FAILED, error),
    };
    job::enlist(&engine);
    engine.set_seed(options.seed);
    engine.set_memory_limit(options.memory_limit);
    nnscript_engine::host::probe_heap_with(&engine, free_memory::bytes);
    let profile = options.profile.as_ref().filter(|_| job::is_first());
    let profile = match profile
        .map(|path| Profile::start(&engine, path))
        .transpose()
    {
        Ok(profile) => profile,
        Err(error) => return fail(EXIT_BAD_USAGE, error),
    };

    let runner = Runner::new(&engine, Terminal::new(quiet))
        .arguments(options.arguments.clone())
        .files(Files::Anywhere)
        .hub(HuggingFaceHub::from_env())
        .stack_size(Runner::STACK_BYTES);
    let failure = work(&runner).err();
    let status = failure.as_ref().map_or(ExitCode::SUCCESS, |failure| {
        job::fail(failure.status, &failure.text)
    });
    let title = match &options.task {
        Task::Run(Script::File(path)) | Task::Inspect(path) => path.display().to_string(),
        Task::Run(Script::Text(_)) => "-e".to_owned(),
        _ => "stdin".to_owned(),
    };
    let failure = failure.as_ref().map(|failure| failure.text.as_str());
    if let Some(Err(error)) = profile.map(|profile| profile.finish(&title, failure)) {
        return fail(EXIT_FAILED, error);
    }
    if let Err(error) = job::leave(&engine) {
        return fail(EXIT_FAILED, error);
    }
    if !quiet && matches!(options.task, Task::Run(_)) && engine.memory().peak_bytes > 0 {
        tell(memory_summary(&engine));
    }
    status
}

fn run(runner: &Runner, script: &Script) -> Result<(), Failure> {
    match script {
        Script::File(path) => Ok(runner.run_file(path)?),
        Script::Text(text) => Ok(runner.run("-e", text)?),
        Script::Stdin => match read_stdin() {
            Ok(text) if text.trim().is_empty() => Err(Failure::new(
                EXIT_BAD_USAGE,
                "give a script, or -e with code; see --help",
            )),
            Ok(text) => Ok(runner.run("stdin", &text)?),
            Err(error) => Err(Failure::new(
                EXIT_BAD_USAGE,
                format_args!("cannot read a script from stdin: {error}"),
            )),
        },
        Script::Prompt => repl::run(runner).map_err(|error| {
            Failure::new(
                EXIT_FAILED,
                format_args!("cannot read from the terminal: {error}"),
            )
        }),
    }
}

fn read_stdin() -> io::Result<String> {
    let text = io::read_to_string(io::stdin().take(MAX_PIPED_BYTES + 1))?;
    match text.len() as u64 {
        ..=MAX_PIPED_BYTES => Ok(text),
        _ => Err(io::Error::other(format!(
            "it has more than {MAX_PIPED_BYTES} bytes"
        ))),
    }
}

fn memory_summary(engine: &Engine) -> String {
    let memory = engine.memory();
    let resident = process::memory()
        .peak_rss_bytes
        .map(|bytes| format!(", {} resident", Bytes(bytes)));
    format!(
        "peak memory: {} in tensors{}; left alive: {} tensors, {}",
        Bytes(memory.peak_bytes),
        resident.unwrap_or_default(),
        memory.tensors,
        Bytes(memory.bytes)
    )
}
