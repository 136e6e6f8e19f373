//! Users' own layers, steps and gradients. Each script in this folder checks itself.

mod options;

use std::fs;

use crate::harness::{Folder, SMALL_MODEL, assert_errors, eval, root, scripts};

/// A step that uses most of what a fit has to keep track of. It needs `callbacks`.
pub const GAN: &str = include_str!("gan.rhai");

scripts!(
    layers,
    inputs,
    gradients,
    jit,
    step_fit,
    toolbox,
    captures,
    mistakes,
    attention,
    output_layer,
    lora,
    sparse_updates
);

#[test]
fn a_step_that_is_stopped_at_any_batch_resumes_to_the_same_bits() {
    let script = |stop_at: usize| {
        format!(
            r#"let batches = 0;
            let callbacks = [
                BackupAndRestore("backup", 3), CSVLogger("log.csv"),
                ReduceLROnPlateau("val_maker_loss", 0.5, 1),
                EarlyStopping(#{{ monitor: "val_binary_accuracy", patience: 9, restore_best_weights: true }}),
                LambdaCallback(#{{ on_batch_begin: |batch, logs| {{
                    batches += 1;
                    if batches == {stop_at} {{ throw "a bad node"; }}
                }} }}),
            ];
            {GAN}"#
        )
    };
    let whole = Folder::new();
    let expected = whole.eval(&script(0)).succeeds().stdout;
    for stop_at in [2, 4, 5, 7, 10, 12] {
        let cut = Folder::new();
        cut.eval(&script(stop_at)).fails(&["a bad node"]);
        assert_eq!(
            cut.eval(&script(0)).succeeds().stdout,
            expected,
            "after batch {stop_at}"
        );
        assert_eq!(
            fs::read(cut.path("log.csv")).unwrap(),
            fs::read(whole.path("log.csv")).unwrap()
        );
    }
}

#[test]
fn a_planned_step_recomputes_under_a_limit_and_keeps_its_bits() {
    let script = r#"let x = random_normal([512, 32]);
        let model = Sequential([Input([32])]);
        for block in 0..16 { model.add(Dense(32, "tanh")); }
        let optimizer = Adam().build(model.trainable_weights);
        let step = jit(|x| {
            let result = value_and_grad(model.trainable_weights, || model.apply(x).square().mean());
            optimizer.apply(result.grads);
            result.value
        });
        let before = memory().bytes;
        let planned = step.plan(x).total;
        step.apply(x);
        assert(memory().peak_bytes == before + planned);
        print(step.apply(x).item());"#;
    let run = |limit| crate::harness::run(&["--memory-limit", limit, "-e", script]);
    let roomy = run("100MB").succeeds();
    let tight = run("1100kB").succeeds().says(&["recomputes activations"]);
    assert_eq!(tight.stdout, roomy.stdout);
    assert!(!roomy.stderr.contains("recomputes"));

    let refused = script.replace("assert(", "(");
    crate::harness::run(&["--memory-limit", "400kB", "-e", &refused])
        .fails(&["this step needs", "optimizer state"]);
}

#[test]
fn plans_are_bounded_in_number() {
    let script = "let f = jit(|x| x.exp().sum());
        let model = Sequential([Input([1]), Dense(1)]);
        model.compile(\"adam\", \"mse\");
        f.apply(ones([1000]));
        assert_no_leak(8, |round| for rows in 100 + 20 * round..120 + 20 * round {
            let x = ones([rows, 1]);
            f.apply(x);
            model.predict(x, #{ batch_size: rows });
            model.train_on_batch(x, x);
        });";
    eval(script)
        .succeeds()
        .says(&["recorded and planned 32 times"]);
}

#[test]
fn repeated_calls_are_planned_once() {
    let plans = |calls: usize| {
        let script = format!(
            "{SMALL_MODEL} let f = jit(|x, rate| model.apply(x) * rate);
            for i in 0..{calls} {{ model.predict(x); model.train_on_batch(x, y); f.apply(x, 0.5 * i); }}"
        );
        let engine = nnscript_core::Engine::cpu();
        let count = std::rc::Rc::new(std::cell::Cell::new(0));
        let counter = count.clone();
        let observer = move |observation: nnscript_engine::host::Observation| {
            if let nnscript_engine::host::Observation::Planned { .. } = observation {
                counter.set(counter.get() + 1);
            }
        };
        nnscript_engine::host::observe(&engine, Some(std::rc::Rc::new(observer)));
        nnscript::Runner::new(&engine, Silent)
            .run("test", &script)
            .unwrap();
        count.get()
    };
    assert_eq!([plans(1), plans(9)], [3, 3]);
}

struct Silent;

impl nnscript::Host for Silent {
    fn print(&self, _: &str) {}
}

#[test]
fn a_custom_layer_shows_by_name() {
    let model = r#"let scale = Layer(|shape| { let w = weight([shape[-1], 9]); |x| x @ w }, #{ name: "mine" });
        let model = Sequential([Input([3]), scale]);"#;
    let folder = Folder::new();
    let script =
        format!("{model} model.summary(); model.predict(ones([2, 3])); print(memory_report());");
    let outcome = folder
        .run(&["--profile", "run.json", "-e", &script])
        .succeeds();
    assert!(
        outcome.stdout.contains("mine (Layer)") && outcome.stdout.contains("mine/weight"),
        "{}",
        outcome.stdout
    );
    assert!(
        fs::read_to_string(folder.path("run.json"))
            .unwrap()
            .contains("\"mine\"")
    );
}

#[test]
fn side_effects_and_shuffled_states_are_warned_of() {
    eval(
        "let calls = 0; let f = jit(|x| { calls += 1; x }); f.apply(1.0); f.apply(2.0); \
         print(calls);",
    )
    .prints("1")
    .says(&["changes calls", "Variable"]);
    let stateful =
        "let model = Sequential([Input([2, 1], #{ batch_size: 2 }), GRU(1, #{ stateful: true })]);
        model.compile(\"sgd\", \"mse\");";
    eval(&format!(
        "{stateful} model.fit(ones([4, 2, 1]), ones([4]));"
    ))
    .succeeds()
    .says(&["shuffle: false"]);
    assert_errors(
        stateful,
        &[
            ("model.predict(ones([3, 2, 1]))", &["exactly 2 samples"]),
            (
                "model.export_onnx(\"never.onnx\")",
                &["assigns to", "when it predicts"],
            ),
            (
                "Sequential([Input([2, 1]), GRU(1, #{ stateful: true })])",
                &["batch_size"],
            ),
        ],
    );
}

#[test]
fn mistakes_in_own_code_say_what_to_do() {
    assert_errors(
        SMALL_MODEL,
        &[
            (
                "jit(|x| x.sum().item()).apply(x)",
                &["has no values", "return it"],
            ),
            ("jit(|x| if x.sum() > 0 { x }).apply(x)", &["item"]),
            ("jit(|x| model.predict(x)).apply(x)", &["apply"]),
            (
                "jit(|x| Variable(1.0)).apply(x)",
                &["cannot be made inside jit"],
            ),
            ("jit(|x| set_seed(1)).apply(x)", &["set_seed cannot"]),
            ("jit(|x| x).apply(x, y)", &["wrong number of parameters"]),
            ("jit(|x| x).call(x)", &["call is for closures", "apply"]),
            ("model.export(\"m.onnx\")", &["export_onnx"]),
            ("jit(|x| x).fit(x, y)", &["|x, y|"]),
            ("jit(|x| ()).fit(x)", &["nothing to log"]),
            ("jit(|x| #{ loss: x.log().mean() }).fit(x)", &["NaN"]),
            (
                "jit(|x| #{ a: x }).fit(x, #{ callbacks: [EarlyStopping(\"loss\")] })",
                &["logs only a"],
            ),
            (
                "jit(|x| #{ a: x }).fit(x, #{ callbacks: [LearningRateScheduler(|e, r| r)] })",
                &["no optimizer"],
            ),
            ("weight([2])", &["while a Layer is built"]),
            ("add_loss(x)", &["forward pass"]),
            ("Layer(|shape| 3).apply(x)", &["must be a closure", "|x|"]),
            (
                "Layer(|shape| |x| x * weight([1])).apply(x)",
                &["while a Layer is built"],
            ),
            (
                "Layer(|shape| |x| x * x.mean().item()).apply(x)",
                &["has no values"],
            ),
            (
                "Layer(|shape| |x, training| Dense(2).apply(x)).apply(x)",
                &["when the layer is built"],
            ),
            (
                "let w = Variable(0.0); Lambda(|x| { w.assign(1); x }).apply(x)",
                &["cannot assign", "Layer"],
            ),
            (
                "let m = Sequential([Dense(1)]); value_and_grad(m.trainable_weights, || \
                 m.apply(x).sum())",
                &["no variables", "Input"],
            ),
            (
                "value_and_grad(x, || #{ total: x.sum() })",
                &["has no loss"],
            ),
            (
                "scan(|c, x| [c + x, ()], 0.0, x)",
                &["must keep its shapes"],
            ),
            ("scan(|c, x| c, 0.0, x)", &["[carry, y]"]),
            (
                "custom_gradient(|x| [x, |g| g.sum()]).call(x)",
                &["shapes of its function's arguments"],
            ),
            ("x.with_mask(ones([3]))", &["does not cover"]),
            ("model.predict(#{ a: x })", &["not every input", "name"]),
            (
                "let a = Input([3], #{ name: \"age\" }); Model(a, a * 2).predict(#{ aeg: x })",
                &["\"age\"", "\"aeg\""],
            ),
            (
                "let d = Dense(3); let a = Input([3]); let b = d.apply(d.apply(a)); d.output",
                &["applied 2 times"],
            ),
            (
                "model.compile(\"sgd\", MeanSquaredError(#{ reduction: () }))",
                &["no reduction"],
            ),
            (
                "model.compile(\"sgd\", \"mse\", #{ metrics: [Mean()] })",
                &["step of your own"],
            ),
            (
                "model.compile(Optimizer(|w, g, s, r, t| [w, [g]]), \"mse\"); model.fit(x, y)",
                &["0 slot(s)"],
            ),
            ("L2().result()", &["no metric"]),
            (
                "model.optimizer.save(\"never.safetensors\")",
                &["saved and loaded with the model"],
            ),
            (
                "model.fit(x, y, #{ callbacks: [LambdaCallback(#{ on_epoch_end: |e, logs| logs.f1 \
                 = 1 }), EarlyStopping(#{ monitor: \"f2\", mode: \"max\" })] })",
                &["did you mean \"f1\""],
            ),
            ("model(x)", &["model.apply(x)"]),
            ("fn run(net, x) { net(x) } run(model, x)", &["net.apply(x)"]),
            ("tok_q(x)", &["the script reference"]),
        ],
    );
}

#[test]
fn an_optimizers_state_of_version_1_loads_and_is_checked() {
    let path = root().join("tests/fixtures/optimizer_v1.safetensors");
    let setup = format!("let path = {path:?}; let w = Variable([1.0, 2.0]);");
    // It took one step, with a gradient of [1, -2].
    let script = "let state = Adam().build([w]);
        state.load(path);
        assert_close(state.learning_rate, 0.25);
        assert_close(state.variables[0].value, 1);
        assert_close(state.variables[2].value, [0.1, -0.2]);";
    eval(&format!("{setup} {script}")).succeeds();
    assert_errors(
        &setup,
        &[
            (
                "SGD().build([w]).load(path)",
                &["state of \"Adam\", not of SGD"],
            ),
            (
                "Adam().build([Variable(1.0)]).load(path)",
                &["nothing that suits"],
            ),
            (
                "Adam().build([w, Variable(1.0)]).load(path)",
                &["has 4 tensors"],
            ),
            ("load_model(path)", &["optimizer's state"]),
            (
                "Adam().build([w]).load(\"tests/fixtures/model_v1.safetensors\")",
                &["load_model"],
            ),
        ],
    );
}

#[test]
fn a_stored_model_of_the_users_own_code_still_opens() {
    let script = r#"let model = load_model("tests/fixtures/model_v1_own_code.safetensors");
        let x = #{ series: arange(12.0).reshape([2, 3, 2]) / 10 };
        assert_close(model.predict(x), model.metadata.predicted);
        assert_close(model.fit(x, ones([2]), #{ epochs: 2, verbose: 0 }).loss, model.metadata.losses);"#;
    eval(script).succeeds();
}

#[test]
fn mistakes_with_adapters_are_named() {
    let folder = Folder::new();
    let setup = r#"let model = Sequential([Input([3]), Dense(5, #{ name: "hidden" }), Dense(2)]);"#;
    let save = r#"model.save("whole.safetensors"); model.enable_lora(2); model.save_lora_weights("a.safetensors")"#;
    folder.eval(&format!("{setup} {save}")).succeeds();
    let cases: [(&str, &[&str]); 10] = [
        ("model.enable_lora(0)", &["rank", "above zero"]),
        (
            r#"model.enable_lora(2, #{ targets: "hiden" })"#,
            &["selects no kernel", "did you mean \"hidden\""],
        ),
        (
            r#"model.enable_lora(2, #{ modules_to_save: "head" })"#,
            &["no layer", "\"head\""],
        ),
        (
            "model.enable_lora(2); model.enable_lora(2)",
            &["has adapters already"],
        ),
        ("Dense(3).enable_lora(2)", &["no kernel", "seen an input"]),
        ("model.merge_lora()", &["has no adapters"]),
        (
            r#"load_model("a.safetensors")"#,
            &["LoRA adapters", "load_lora_weights"],
        ),
        (
            r#"model.load_lora_weights("whole.safetensors")"#,
            &["whole.safetensors", "no LoRA adapters"],
        ),
        (
            r#"Sequential([Input([3]), Dense(2)]).load_lora_weights("a.safetensors")"#,
            &["a.safetensors"],
        ),
        (
            r#"Sequential([Input([4]), Dense(5, #{ name: "hidden" }), Dense(2)]).load_lora_weights("a.safetensors")"#,
            &["does not suit", "hidden/kernel"],
        ),
    ];
    for (script, phrases) in cases {
        folder.eval(&format!("{setup} {script}")).fails(phrases);
    }
}
