//! The `nnscript` command: runs a script, and says how much memory it took.

mod allocator;
mod device;
mod options;
mod process;
mod terminal;

use std::process::ExitCode;

use nnscript::profile::Profile;
use nnscript::{Cause, Files, Runner};
use nnscript_core::{Bytes, Engine};

use crate::options::{Options, Script};
use crate::terminal::{Terminal, tell};

const EXIT_FAILED: u8 = 1;
const EXIT_BAD_USAGE: u8 = 2;
const EXIT_INTERRUPTED: u8 = 130;

fn main() -> ExitCode {
    allocator::configure();
    let options = options::parse();
    terminal::catch_ctrl_c();
    // The main thread's stack is whatever the system gives it.
    match std::thread::Builder::new().stack_size(Runner::STACK_BYTES).spawn(|| run(options)) {
        Ok(script) => script.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(error) => {
            tell(format_args!("error: cannot start the script's thread: {error}"));
            EXIT_FAILED.into()
        }
    }
}

fn run(options: Options) -> ExitCode {
    let engine = match options.device.open(options.threads, options.quiet) {
        Ok(engine) => engine,
        Err(error) => {
            tell(format_args!("error: {error}"));
            return EXIT_FAILED.into();
        }
    };
    engine.set_seed(options.seed);
    engine.set_memory_limit(options.memory_limit);
    nnscript_core::device::probe_heap_with(&engine, process::free_bytes);
    let profile = match options.profile.map(|path| Profile::start(&engine, &path)).transpose() {
        Ok(profile) => profile,
        Err(error) => {
            tell(format_args!("error: {error}"));
            return EXIT_BAD_USAGE.into();
        }
    };

    let runner = Runner::new(&engine, Terminal::new(options.quiet))
        .arguments(options.arguments)
        .files(Files::Anywhere)
        .stack_size(Runner::STACK_BYTES);
    let outcome = match &options.script {
        Script::File(path) => runner.run_file(path),
        Script::Inspect(path) => runner.inspect(path),
        Script::Text(text) => runner.run("-e", text),
    };
    if let Err(error) = &outcome {
        tell(error);
    }
    let title =
        if let Script::File(path) = &options.script { path.display().to_string() } else { "-e".into() };
    if let Some(Err(error)) = profile.map(|profile| profile.finish(&title)) {
        tell(format_args!("error: {error}"));
        return EXIT_FAILED.into();
    }
    if !options.quiet && !matches!(options.script, Script::Inspect(_)) && engine.memory().peak_bytes > 0 {
        tell(memory_summary(&engine));
    }
    match outcome.map_err(|error| error.cause()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Cause::Usage) => EXIT_BAD_USAGE.into(),
        Err(Cause::Cancelled) => EXIT_INTERRUPTED.into(),
        Err(_) => EXIT_FAILED.into(),
    }
}

fn memory_summary(engine: &Engine) -> String {
    let memory = engine.memory();
    let resident = process::memory().peak_rss_bytes.map(|bytes| format!(", {} resident", Bytes(bytes)));
    format!(
        "peak memory: {} in tensors{}; left alive: {} tensors, {}",
        Bytes(memory.peak_bytes),
        resident.unwrap_or_default(),
        memory.tensors,
        Bytes(memory.bytes)
    )
}
