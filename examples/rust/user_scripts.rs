//! A monitoring program that lets its users script their own models of a sensor, and survives their
//! mistakes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use nnscript::rhai::{self, Dynamic, EvalAltResult, Map};
use nnscript::{Cause, HeapMeter, Host, Progress, Runner};
use nnscript_core::prelude::*;

/// Lets the runner bound a script's arrays and strings, as the engine bounds its tensors.
#[global_allocator]
static HEAP: HeapMeter = HeapMeter(std::alloc::System);

/// A type of the host's own, which scripts see beside ours.
#[derive(Clone)]
struct Sensor {
    name: String,
    volts: Tensor,
}

fn register(rhai: &mut rhai::Engine) {
    rhai.register_type_with_name::<Sensor>("Sensor")
        .register_get("name", |sensor: &mut Sensor| sensor.name.clone())
        .register_fn(
            "last",
            |sensor: Sensor, count: rhai::INT| -> Result<Tensor, Box<EvalAltResult>> {
                let start = (count as isize).saturating_neg();
                sensor
                    .volts
                    .slice(0, start..)
                    .map_err(|error| error.to_string().into())
            },
        );
}

/// Shows a script's output, and tells the supervisor of each epoch.
struct Console {
    epochs: Sender<usize>,
    cancelled: Arc<AtomicBool>,
}

impl Host for Console {
    fn print(&self, text: &str) {
        println!("  > {text}");
    }

    fn progress(&self, progress: Progress) {
        if let Progress::EpochEnded(status) = progress {
            self.epochs.send(status.epoch).unwrap_or_default();
        }
    }

    fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }
}

/// Runs one user's script, while another thread stands by to cancel it.
fn run(
    name: &str,
    script: &str,
    sensor: &Sensor,
    celsius: &Tensor,
) -> Result<Dynamic, nnscript::Error> {
    let (epochs, reports) = mpsc::channel();
    let cancelled = Arc::new(AtomicBool::new(false));
    let runner = Runner::new(
        celsius.engine(),
        Console {
            epochs,
            cancelled: Arc::clone(&cancelled),
        },
    )
    .operation_limit(1_000_000)
    .heap_limit(32 << 20)
    .extend(register);
    thread::spawn(move || {
        // A hundred epochs are enough for anyone, and so is a minute of silence.
        while let Ok(..100) = reports.recv_timeout(Duration::from_secs(60)) {}
        cancelled.store(true, Relaxed);
    });
    let variables = [
        ("sensor", Dynamic::from(sensor.clone())),
        ("celsius", Dynamic::from(celsius.clone())),
    ];
    runner.eval(
        name,
        script,
        Map::from(variables.map(|(name, value)| (name.into(), value))),
    )
}

const CALIBRATE: &str = r#"
    let model = Sequential([Input([1]), Dense(1)]);
    model.compile(#{ optimizer: SGD(0.3), loss: "mse" });
    let history = model.fit(sensor.last(200), celsius[-200..], #{ epochs: 40 });
    print(`${sensor.name} is calibrated after ${history.loss.len()} epochs`);
    model"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::cpu();
    engine.set_memory_limit(Some(16 << 20));
    let volts = engine.random(
        [500, 1],
        Distribution::Uniform {
            low: 0.0,
            high: 1.0,
        },
    )?;
    let celsius = volts.mul(100)?.sub(50)?;
    let sensor = Sensor {
        name: "boiler".to_owned(),
        volts,
    };
    let before = engine.memory().bytes;

    println!("calibrate.rhai");
    let model = run("calibrate.rhai", CALIBRATE, &sensor, &celsius)?.try_cast::<Model>();
    let reading = model
        .ok_or("the script must end with a model")?
        .predict(&engine.tensor([1, 1], &[0.75f32])?)?
        .item()?;
    println!("  0.75 V is {reading:.1} °C");
    assert!((reading - 25.0).abs() < 0.1);

    for (name, script, expected) in [
        (
            "impatient.rhai",
            &*CALIBRATE.replace("40", "100000"),
            Cause::Cancelled,
        ),
        (
            "endless.rhai",
            "let m = #{ kept: ones([1000]) }; m.again = || m; loop {}",
            Cause::Limit,
        ),
        (
            "recursive.rhai",
            "fn deeper(n) { deeper(n + 1) } deeper(0)",
            Cause::Limit,
        ),
        (
            "wordy.rhai",
            "let text = \"x\"; loop { text += text; }",
            Cause::Limit,
        ),
        ("greedy.rhai", "ones([10000, 10000])", Cause::Script),
        ("curious.rhai", "read_csv(\"salaries.csv\")", Cause::Script),
    ] {
        println!("{name}");
        let error = run(name, script, &sensor, &celsius).expect_err("each of these goes wrong");
        println!(
            "  {:?}: {}",
            error.cause(),
            error.message().lines().next().unwrap_or_default()
        );
        assert_eq!((error.cause(), engine.memory().bytes), (expected, before));
    }
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
