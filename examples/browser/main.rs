//! The page's WebAssembly: a WASI program that runs one script, and writes what happens as lines of
//! JSON.
//!
//! Its arguments are the script's path and then `name=value` pairs. The page's worker supplies the
//! files.

use std::alloc::System;
use std::cell::Cell;
use std::time::{Duration, Instant};

use nnscript::{Files, Host, ProcessMemory, Progress, Runner, Status};
use nnscript_core::{Engine, Memory};
use serde_json::{Map, Value, json};

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, usize::MAX);

const MEASURE_EVERY: Duration = Duration::from_millis(50);
/// The clock is a call into JavaScript, too dear to make at each of a script's operations.
const OPERATIONS_FOR_EACH_LOOK: usize = 16;

struct Page {
    engine: Engine,
    operations: Cell<usize>,
    measured_at: Cell<Instant>,
    /// The most bytes seen in tensors since the last reading, and the engine's peak at that reading.
    most_bytes: Cell<usize>,
    peak_bytes: Cell<usize>,
}

impl Page {
    fn send(&self, event: Value) {
        println!("{event}");
        self.measure_if_due();
    }

    fn measure_if_due(&self) {
        if self.measured_at.get().elapsed() >= MEASURE_EVERY {
            self.measured_at.set(Instant::now());
            let Memory {
                bytes, peak_bytes, ..
            } = self.engine.memory();
            // A tensor that came and went between two readings still shows.
            let is_new_peak = self.peak_bytes.replace(peak_bytes) < peak_bytes;
            let most = self.most_bytes.take();
            println!(
                "{}",
                memory(if is_new_peak {
                    peak_bytes
                } else {
                    most.max(bytes)
                })
            );
        }
    }
}

impl Host for Page {
    fn print(&self, text: &str) {
        self.send(json!({ "kind": "print", "text": text }));
    }

    fn warn(&self, text: &str) {
        self.send(json!({ "kind": "warning", "text": text }));
    }

    fn progress(&self, progress: Progress) {
        let event = |kind,
                     Status {
                         epoch,
                         epochs,
                         step,
                         steps,
                         logs,
                         ..
                     }| {
            let logs: Map<_, _> = logs
                .iter()
                .map(|(name, value)| (name.to_owned(), value.into()))
                .collect();
            json!({
                "kind": kind,
                "epoch": epoch,
                "epochs": epochs,
                "step": step,
                "steps": steps,
                "logs": logs,
            })
        };
        match progress {
            Progress::Training(status) => self.send(event("step", status)),
            Progress::EpochEnded(status) => self.send(event("epoch", status)),
            Progress::LeakCheck { done, rounds, .. } => {
                self.send(json!({ "kind": "round", "done": done, "rounds": rounds }))
            }
            Progress::Notice(text) => self.print(text),
            _ => {}
        }
    }

    /// The page stops a script by ending its worker, so this is only a regular chance to measure.
    fn is_cancelled(&self) -> bool {
        self.most_bytes
            .update(|most| most.max(self.engine.memory().bytes));
        self.operations
            .set((self.operations.get() + 1) % OPERATIONS_FOR_EACH_LOOK);
        if self.operations.get() == 0 {
            self.measure_if_due();
        }
        false
    }

    fn process_memory(&self) -> ProcessMemory {
        // WebAssembly's memory never shrinks, so it is its own peak.
        ProcessMemory {
            heap_bytes: Some(HEAP.allocated()),
            rss_bytes: linear_memory(),
            peak_rss_bytes: linear_memory(),
        }
    }
}

fn memory(tensors: usize) -> Value {
    json!({
        "kind": "memory",
        "tensors": tensors,
        "heap": HEAP.allocated(),
        "wasm": linear_memory(),
    })
}

fn linear_memory() -> Option<usize> {
    #[cfg(target_arch = "wasm32")]
    return Some(std::arch::wasm32::memory_size::<0>().saturating_mul(64 << 10));
    #[cfg(not(target_arch = "wasm32"))]
    None
}

fn run(engine: &Engine) -> Result<(), String> {
    let mut words = std::env::args().skip(1);
    let path = words.next().ok_or("error: no script was named")?;
    let arguments = words.map(|word| match word.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Err(format!(
            "error: a script's arguments are written name=value, and {word:?} is not"
        )),
    });
    let page = Page {
        engine: engine.clone(),
        operations: Cell::new(0),
        measured_at: Cell::new(Instant::now()),
        most_bytes: Cell::new(0),
        peak_bytes: Cell::new(0),
    };
    let runner = Runner::new(engine, page)
        .files(Files::Anywhere)
        .arguments(arguments.collect::<Result<Vec<_>, _>>()?);
    runner.run_file(path).map_err(|error| error.to_string())
}

fn main() {
    let engine = Engine::cpu();
    println!("{}", memory(0));
    let error = run(&engine).err();
    let Memory {
        bytes, peak_bytes, ..
    } = engine.memory();
    println!(
        "{}",
        json!({ "kind": "end", "error": error, "peak": peak_bytes, "last": memory(bytes) })
    );
}
