//! The library, as a Rust host uses it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use nnscript::rhai::{Dynamic, Map};
use nnscript::{Cause, Files, HeapMeter, Host, Progress, Runner};
use nnscript_core::prelude::*;

use crate::harness::{Folder, SMALL_MODEL};

thread_local! {
    pub static HELD: Cell<isize> = const { Cell::new(0) };
    /// All the bytes that were asked for, whether or not they have been freed.
    pub static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// Counts what each test's thread holds.
struct Counting;

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises.
        let block = unsafe { System.alloc(layout) };
        HELD.set(
            HELD.get()
                + if block.is_null() {
                    0
                } else {
                    layout.size() as isize
                },
        );
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's promises.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static HEAP: HeapMeter<Counting> = HeapMeter(Counting);

/// Keeps what is printed, and cancels the run when that is "stop".
#[derive(Clone, Default)]
struct Recorder(Rc<RefCell<Vec<String>>>);

impl Host for Recorder {
    fn print(&self, text: &str) {
        self.0.borrow_mut().push(text.to_owned());
    }

    fn is_cancelled(&self) -> bool {
        self.0.borrow().last().is_some_and(|text| text == "stop")
    }
}

fn runner() -> (Engine, Runner) {
    let engine = Engine::cpu();
    (engine.clone(), Runner::new(&engine, Recorder::default()))
}

#[track_caller]
fn assert_ends(runner: &Runner, script: &str, cause: Cause, phrase: &str) {
    let error = runner.run("user", script).expect_err(script);
    assert!(
        error.cause() == cause && error.message().contains(phrase),
        "{script} gave {error:?}"
    );
}

#[test]
fn however_a_run_ends_its_tensors_are_freed_and_the_host_is_let_go() {
    let engine = Engine::cpu();
    let host = Recorder::default();
    let runner = Runner::new(&engine, host.clone());
    let cycle = "let m = #{ t: ones([9]) }; m.f = || m;";

    runner
        .run("fine", &format!("{cycle} print(memory().rss_bytes == ());"))
        .unwrap();
    let error = runner
        .run("failing", &format!("{cycle}\nassert(false, \"no\");"))
        .unwrap_err();
    assert_eq!(
        (error.cause(), error.message(), error.location()),
        (Cause::Script, "no", Some(("failing", 2)))
    );
    let error = runner
        .run("endless", &format!("{cycle} print(\"stop\"); loop {{}}"))
        .unwrap_err();
    assert_eq!(error.cause(), Cause::Cancelled);

    assert_eq!(
        (engine.memory().tensors, engine.memory().peak_bytes),
        (0, 36)
    );
    assert_eq!(*host.0.borrow(), ["true", "stop"]);
    drop(runner);
    assert_eq!(Rc::strong_count(&host.0), 1);
}

#[test]
fn no_run_leaves_a_byte_on_the_heap() {
    let runner = runner().1.operation_limit(5000);
    let scripts = [
        format!("{SMALL_MODEL} let m = #{{ model: model }}; m.f = || m; model.fit(x, y);"),
        format!("{SMALL_MODEL} let a = []; a.push(|| a); model.fit(x, y, #{{ epochs: 1000000 }});"),
        format!(
            "{SMALL_MODEL}
            let fail = LambdaCallback(#{{ on_epoch_end: |e, l| throw model }});
            model.fit(x, y, #{{ callbacks: [fail] }});"
        ),
        "const A = ones([3]); const M = Sequential([]); M.add(Lambda(|x| x * A));".to_owned(),
        "let m = Sequential([]); m.add(Lambda(|x| m.apply(x)));".to_owned(),
        "const A = ones([3]); const G = generator(|step| [A, A], #{ steps: 1 });".to_owned(),
    ];
    for script in &scripts {
        let held_after_a_run = || {
            drop(runner.run("user", script));
            HELD.get()
        };
        assert_eq!(held_after_a_run(), held_after_a_run(), "{script}");
    }
}

#[test]
fn tensors_and_models_pass_both_ways_and_only_what_is_handed_back_stays() {
    let (engine, runner) = runner();
    let x = engine.ones([2, 3], DType::F32).unwrap();
    let given = Model::sequential(&engine, [3])
        .add(Dense::new(2))
        .build()
        .unwrap();
    let expected = given.predict(&x).unwrap().to_vec::<f32>().unwrap();
    let before = engine.memory().bytes;

    let variables = Map::from([
        ("x".into(), Dynamic::from(x.clone())),
        ("base".into(), Dynamic::from(given.clone())),
    ]);
    let script =
        "let m = #{ junk: ones([999]) }; m.f = || m; let y = base.predict(x) * 2; let f = || y;
        #{ y: y, model: Sequential([Input([3]), base, Lambda(|t| t * 2)]) }";
    let mut result = runner
        .eval("user", script, variables)
        .unwrap()
        .cast::<Map>();
    assert_eq!(engine.memory().bytes, before + 16);

    let y = result.remove("y").unwrap().cast::<Tensor>();
    let model = result.remove("model").unwrap().cast::<Model>();
    let doubled: Vec<f32> = expected.iter().map(|value| value * 2.0).collect();
    assert_eq!(y.to_vec::<f32>().unwrap(), doubled);
    assert_eq!(model.predict(&x).unwrap().to_vec::<f32>().unwrap(), doubled);
}

#[test]
fn a_host_reads_and_writes_the_model_files_that_scripts_do() {
    let (engine, runner) = runner();
    let folder = Folder::new();
    let desktop = crate::harness::root().join("examples/microcontroller/desktop.rhai");
    folder
        .run(&[desktop.to_str().unwrap(), "model=first.safetensors"])
        .succeeds();
    let model = nnscript::load_model(&engine, folder.path("first.safetensors")).unwrap();
    nnscript::save_model(&model, folder.path("second.safetensors")).unwrap();

    let script = "load_model(\"second.safetensors\").predict([[0.1, -2.0, 0.3]]).argmax().item()";
    let axis = runner
        .files(Files::Within(folder.path("")))
        .eval("user", script, Map::new())
        .unwrap();
    assert_eq!(axis.as_int(), Ok(1));
    let error = nnscript::load_model(&engine, folder.path("absent")).unwrap_err();
    assert_eq!(error.kind(), nnscript_core::ErrorKind::File);
}

#[test]
fn a_model_whose_closure_was_never_recorded_says_so_after_the_run() {
    let (engine, runner) = runner();
    let model = runner
        .eval("user", "Sequential([Lambda(|x| x * 2)])", Map::new())
        .unwrap()
        .cast::<Model>();
    let error = model
        .predict(&engine.ones([1, 2], DType::F32).unwrap())
        .unwrap_err();
    assert!(error.message().contains("no longer running"), "{error}");
}

#[test]
fn a_host_adds_functions_and_types_but_cannot_displace_the_limits() {
    #[derive(Clone)]
    struct Sensor(Engine, f64);
    let (engine, runner) = runner();
    let runner = runner.operation_limit(1000).extend(move |rhai| {
        let engine = engine.clone();
        rhai.register_type_with_name::<Sensor>("Sensor")
            .register_fn("sensor", move |level: f64| Sensor(engine.clone(), level))
            .register_fn("read", |sensor: Sensor| {
                sensor.0.full([2], sensor.1, DType::F32).unwrap()
            })
            .register_fn("sum", |sensor: Sensor| sensor.1)
            .on_progress(|_| None);
    });
    let script = "let s = sensor(1.5); `${type_of(s)} ${s.read().sum().item()} ${s.sum()}`";
    assert_eq!(
        runner.eval("user", script, Map::new()).unwrap().to_string(),
        "Sensor 3.0 1.5"
    );
    assert_ends(&runner, "loop {}", Cause::Limit, "1000 operations");
}

#[test]
fn the_budget_covers_loops_callbacks_batches_and_sleep_and_cannot_be_caught() {
    let runner = runner().1.operation_limit(300);
    let busy = "LambdaCallback(#{ on_epoch_end: |e, l| { for i in 0..50 { e += 1; } } })";
    for script in [
        "loop { try { loop {} } catch {} }".to_owned(),
        "let a = [2, 1]; loop { a.sort(|a, b| { loop {} }); }".to_owned(),
        format!("{SMALL_MODEL} model.fit(x, y, #{{ epochs: 1000000000 }});"),
        format!("{SMALL_MODEL} model.fit(x, y, #{{ epochs: 10, callbacks: [{busy}] }});"),
        "for i in 0..290 {} sleep(1e9)".to_owned(),
    ] {
        assert_ends(&runner, &script, Cause::Limit, "budget of 300 operations");
    }
    runner
        .run(
            "user",
            &format!("{SMALL_MODEL} model.fit(x, y, #{{ epochs: 10 }});"),
        )
        .unwrap();
}

#[test]
fn a_huge_allocation_of_any_kind_is_an_error() {
    let (engine, runner) = runner();
    let limited = runner.clone().heap_limit(8_000_000);
    for script in [
        "let s = \"x\"; loop { s += s; }",
        "let a = [0]; loop { a = [a, a]; }",
        "let m = #{ a: [0] }; loop { m.a += m.a; }",
        "let kept = []; loop { kept.push(ones([100000])); }",
        "let a = []; try { a.pad(1000000000000, 0); } catch {}",
        "let row = []; row.pad(10000, 0); let a = []; a.pad(100000, row);",
        "let s = \"\"; s.pad(1000000000000, \"ab\");",
        "blob(1000000000000)",
        "let s = \"\"; s.pad(500000, 'x'); let t = s; s.replace(\"x\", t);",
        "let s = \"\"; s.pad(500000, 'x'); let a = []; a.pad(100000, s); #{ a: a }.to_json()",
    ] {
        assert_ends(&limited, script, Cause::Limit, "8.0 MB of memory");
    }
    assert_ends(
        &runner,
        "let a = []; a.pad(100000000000000000, 0);",
        Cause::Script,
        "out of memory",
    );
    engine.set_memory_limit(Some(1_000_000));
    assert_ends(
        &runner,
        "ones([1000, 1000, 1000])",
        Cause::Script,
        "1.0 MB limit",
    );
    assert_eq!(engine.memory().bytes, 0);
}

#[test]
fn the_functions_that_are_weighed_first_still_do_what_rhais_do() {
    let script = r#"let a = [1];
        a.pad(3, [2]);
        let b = blob(2, 7);
        b.pad(3, 1);
        let s = "aé";
        s.pad(4, 'x');
        s.pad(7, "yz");
        s.replace("x", "--");
        s.replace('é', "ee");
        let c = [[0]];
        c[0].pad(2, 1);
        a.pad(-1, 0);
        let f = || s;
        s.replace("--", "+");
        `${a} ${b} ${blob(1)} ${s} ${c} ${#{ k: a }.to_json()}`"#;
    let runner = runner().1;
    let expected = nnscript::rhai::Engine::new()
        .eval::<String>(script)
        .unwrap();
    assert_eq!(
        runner.eval("user", script, Map::new()).unwrap().to_string(),
        expected
    );
    for script in [
        "const A = []; A.pad(1, 0);",
        "const S = \"\"; S.pad(1, 'x');",
    ] {
        assert_ends(&runner, script, Cause::Script, "constant");
    }
}

#[test]
fn runaway_recursion_is_an_error_on_a_small_stack() {
    let check = || {
        let runner = runner().1;
        for script in [
            "fn f(n) { f(n + 1) + 1 } f(0)".to_owned(),
            "fn f(n) { [n].map(|n| f(n + 1)) } f(0)".to_owned(),
            format!(
                "fn f() {{ {SMALL_MODEL} model.fit(x, y, \
                 #{{ callbacks: [LambdaCallback(#{{ on_epoch_end: |e, l| f() }})] }}) }} f()"
            ),
        ] {
            assert_ends(&runner, &script, Cause::Limit, "nested");
        }
        for (open, close) in [
            ("(", ")"),
            ("[", "]"),
            ("{", "}"),
            ("#{a:", "}"),
            ("abs(", ")"),
            ("|| ", ""),
        ] {
            assert_ends(
                &runner,
                &format!("{}1{}", open.repeat(5000), close.repeat(5000)),
                Cause::Script,
                "nested",
            );
        }
        runner
            .run("user", "fn f(n) { if n > 0 { f(n - 1) } } f(10)")
            .unwrap();
    };
    std::thread::Builder::new()
        .stack_size(1 << 20)
        .spawn(check)
        .unwrap()
        .join()
        .unwrap();
}

#[test]
fn another_thread_cancels_inside_fit_and_the_engine_works_afterwards() {
    struct Watched(Arc<AtomicBool>, mpsc::Sender<usize>);
    impl Host for Watched {
        fn print(&self, _: &str) {}

        fn progress(&self, progress: Progress) {
            if let Progress::EpochEnded(status) = progress {
                self.1.send(status.epoch).unwrap_or_default();
            }
        }

        fn is_cancelled(&self) -> bool {
            self.0.load(Relaxed)
        }
    }
    let engine = Engine::cpu();
    let cancelled = Arc::new(AtomicBool::new(false));
    let (sender, epochs) = mpsc::channel();
    let runner = Runner::new(&engine, Watched(Arc::clone(&cancelled), sender));
    let canceller =
        std::thread::spawn(move || cancelled.store(epochs.iter().any(|epoch| epoch == 3), Relaxed));
    let endless =
        format!("{SMALL_MODEL} try {{ model.fit(x, y, #{{ epochs: 1000000000 }}); }} catch {{}}");
    assert_ends(&runner, &endless, Cause::Cancelled, "interrupted");
    canceller.join().unwrap();

    assert_eq!(engine.memory().bytes, 0);
    let model = Model::sequential(&engine, [1])
        .add(Dense::new(1))
        .build()
        .unwrap();
    model
        .predict(&engine.ones([1, 1], DType::F32).unwrap())
        .unwrap();
}

/// A call for each parameter in the reference that names a file, with `PATH` in that place.
fn calls_that_take_a_path() -> Vec<String> {
    let is_path = |name: &str| {
        ["path", "dir", "directory", "filename", "folder", "journal"]
            .iter()
            .any(|end| name.ends_with(end))
    };
    let mut calls = Vec::new();
    for usage in nnscript::command::manual::reference()
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split('`').next())
    {
        let Some((name, parameters)) = usage
            .strip_suffix(')')
            .and_then(|usage| usage.split_once('('))
        else {
            continue;
        };
        let positional = parameters
            .split("#{")
            .next()
            .unwrap()
            .split(", ")
            .filter(|text| !text.is_empty());
        let needed = positional.filter_map(|text| match text.split(" = ").next().unwrap() {
            name if is_path(name) => Some("PATH"),
            name => (name == text).then_some(name),
        });
        let needed: Vec<&str> = needed.collect();
        // A tokenizer is itself read from files. pretrained/tokenizers.rs has the case of saving one.
        if needed.contains(&"PATH") && !name.starts_with("tokenizer.") {
            calls.push(format!("{name}({})", needed.join(", ")));
        }
    }
    calls
}

#[test]
fn no_file_is_touched_unless_granted() {
    let folder = Folder::new()
        .with("lib.rhai", "fn f() { 1 }")
        .with("inside/keep", "");
    let setup = format!(
        "{SMALL_MODEL} let table = Table(#{{ a: [1] }}); let value = x; let t = x; \
         let history = #{{ loss: [1.0] }};
        let layer = model; let image = zeros([2, 2, 3]); let text = \"\"; let state = SGD().build([Variable(0.0)]);"
    );
    let mut calls = calls_that_take_a_path();
    assert!(
        calls.iter().any(|call| call == "model.save(PATH)"),
        "{calls:?}"
    );
    calls.extend(
        [
            "import PATH as lib",
            "assert_no_leak(3, |round| 1, #{ plot: PATH })",
        ]
        .map(str::to_owned),
    );

    let path = format!("{:?}", folder.path("lib.rhai"));
    let refused = runner().1;
    let confined = runner().1.files(Files::Within(folder.path("inside")));
    for call in calls {
        let script = format!("{setup} {};", call.replace("PATH", &path));
        assert_ends(
            &refused,
            &script,
            Cause::Script,
            "does not let scripts use files",
        );
        assert_ends(&confined, &script, Cause::Script, "outside the folder");
    }
    assert_eq!(
        std::fs::read_to_string(folder.path("lib.rhai")).unwrap(),
        "fn f() { 1 }"
    );
}

#[test]
fn a_granted_folder_is_where_paths_start_and_end() {
    let folder = Folder::new()
        .with(
            "user/main.rhai",
            "import \"parts/a\" as a; print(read_csv(`${script_dir()}/t.csv`).len() + a::n());",
        )
        .with("user/parts/a.rhai", "fn n() { import \"../b\" as b; b::N }")
        .with("user/b.rhai", "export const N = 10;")
        .with("user-other/t.csv", "a\n1\n");
    let host = Recorder::default();
    let runner =
        Runner::new(&Engine::cpu(), host.clone()).files(Files::Within(folder.path("user")));
    runner
        .run(
            "user",
            "write_csv(\"t.csv\", Table(#{ a: [1, 2] })); import \"main\" as main;",
        )
        .unwrap();
    runner.run_file(folder.path("user/main.rhai")).unwrap();
    assert_eq!(*host.0.borrow(), ["12", "12"]);

    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(folder.path("user-other"), folder.path("user/link")).unwrap();
        assert_ends(
            &runner,
            "read_csv(\"link/t.csv\")",
            Cause::Script,
            "outside the folder",
        );
    }
    for path in [
        "../user-other/t.csv",
        "parts/../../new.csv",
        "absent/../../new.csv",
    ] {
        assert_ends(
            &runner,
            &format!("write_csv({path:?}, Table(#{{ a: [1] }}))"),
            Cause::Script,
            "outside the folder",
        );
    }
}

#[test]
fn a_session_keeps_variables_functions_and_imports_and_frees_what_is_shadowed() {
    let folder = Folder::new().with("lib.rhai", "fn twice(n) { n * 2 }");
    let (engine, runner) = runner();
    let mut session = runner.files(Files::Within(folder.path(""))).session();
    let mut eval = |script: &str| session.eval("line", script).map(|value| value.to_string());
    eval("import \"lib\" as lib; fn next(n) { n + 1 } let n = 1; let add = || n += 1;").unwrap();
    eval("let t = ones([100]); throw 1;").unwrap_err();
    assert_eq!(
        eval("add.call(); lib::twice(next(n)) + t.len()").unwrap(),
        "106"
    );
    eval("let t = ones([2]);").unwrap();
    assert_eq!(
        (
            engine.memory().bytes,
            eval("add.call(); n").unwrap().as_str()
        ),
        (8, "3")
    );

    eval(SMALL_MODEL).unwrap();
    eval("let watch = LambdaCallback(#{ on_epoch_end: |epoch, logs| model.predict(x) });").unwrap();
    eval("model.fit(x, y, #{ callbacks: [watch] })").unwrap();
    assert_eq!(
        eval("\nnothing()").unwrap_err().location(),
        Some(("line", 2))
    );
    drop(session);
    assert_eq!(engine.memory().bytes, 0);
}
