//! Estimates how a workload's epoch would scale to more cores than this machine has.
//!
//! `cargo bench -p nnscript --bench cores -- WORKLOAD THREADS` tells the engine that it has that many threads, so that
//! it divides each kernel as it would there, and then runs every job on this one. It prints one JSON line.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::error::Error;
use std::rc::Rc;
use std::time::Instant;

use nnscript::{Files, Host, Runner};
use nnscript_core::{Engine, Threads};
use nnscript_engine::host::{Observation, observe};
use serde_json::json;

/// What it costs to hand a job over and to wait for its end: a round trip between cores, and a little for each worker.
const HANDOVER_S: f64 = 1e-6;
const HANDOVER_PER_WORKER_S: f64 = 4e-8;

/// The seconds of one kind of kernel.
#[derive(Default, Clone, Copy)]
struct Times {
    all: f64,
    /// The part that was in jobs for several threads.
    shared: f64,
    /// What those jobs would take.
    projected: f64,
    /// Their seconds, each times its number of threads.
    weighted: f64,
}

#[derive(Default)]
struct Tally {
    kernel_began: Option<Instant>,
    current: Times,
    by_kernel: BTreeMap<String, Times>,
}

struct Pretended {
    count: usize,
    tally: Rc<RefCell<Tally>>,
}

impl Threads for Pretended {
    fn count(&self) -> usize {
        self.count
    }

    fn broadcast(&self, work: &(dyn Fn(usize) + Sync)) {
        self.broadcast_to(self.count, work);
    }

    fn broadcast_to(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        let began = Instant::now();
        work(0);
        let seconds = began.elapsed().as_secs_f64();
        let threads = count as f64;
        let times = &mut self.tally.borrow_mut().current;
        times.shared += seconds;
        times.projected += seconds / threads + HANDOVER_S + HANDOVER_PER_WORKER_S * threads;
        times.weighted += seconds * threads;
    }
}

impl Tally {
    fn note(&mut self, observation: Observation) {
        match observation {
            Observation::Started => {
                self.current = Times::default();
                self.kernel_began = Some(Instant::now());
            }
            Observation::Finished(label) => {
                let Some(began) = self.kernel_began.take() else {
                    return;
                };
                let seconds = began.elapsed().as_secs_f64();
                let times = self.by_kernel.entry(label.operation.clone()).or_default();
                times.all += seconds;
                times.shared += self.current.shared;
                times.projected += self.current.projected;
                times.weighted += self.current.weighted;
            }
            _ => {}
        }
    }
}

/// The script prints before the epoch that counts.
struct Restarting(Rc<RefCell<Tally>>);

impl Host for Restarting {
    fn print(&self, _text: &str) {
        self.0.take();
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .collect();
    let [workload, threads] = &arguments[..] else {
        return Err("give a workload and a number of threads".into());
    };
    let tally = Rc::<RefCell<Tally>>::default();
    let engine = Engine::cpu_with_threads(Pretended {
        count: threads.parse()?,
        tally: Rc::clone(&tally),
    });
    let observer = Rc::clone(&tally);
    observe(
        &engine,
        Some(Rc::new(move |observation| {
            observer.borrow_mut().note(observation)
        })),
    );
    Runner::new(&engine, Restarting(Rc::clone(&tally)))
        .arguments([("workload".to_owned(), workload.clone())])
        .files(Files::Anywhere)
        .run_file(concat!(env!("CARGO_MANIFEST_DIR"), "/../bench/cores.rhai"))?;

    let kernels = tally.take().by_kernel.into_iter().map(|(name, times)| {
        let serial = times.all - times.shared;
        json!({
            "name": name,
            "seconds": times.all,
            "serial_s": serial,
            "projected_s": serial + times.projected,
            "threads": (serial + times.weighted) / times.all,
        })
    });
    println!("{}", json!({ "kernels": Vec::from_iter(kernels) }));
    Ok(())
}
