//! Knowing a fit's memory beforehand, refusing one that cannot run, recomputing, and mixed
//! precision.

use crate::harness::{Folder, Outcome, SMALL_MODEL, assert_errors, assert_prints, eval, run};

/// `residual(blocks, precision)` gives a compiled network for the images `x` and the labels `y`.
const RESIDUAL: &str = r#"
    fn residual(blocks, precision) {
        set_seed(1);
        let image = Input([12, 12, 3]);
        let x = Conv2D(8, 3, #{ padding: "same" }).apply(image);
        for block in 0..blocks {
            let inner = BatchNormalization().apply(
                Conv2D(8, 3, #{ padding: "same" }).apply(x)
            ).relu();
            if block % 5 == 1 { inner = Dropout(0.1).apply(inner); }
            x = (
                x + BatchNormalization().apply(Conv2D(8, 3, #{ padding: "same" }).apply(inner))
            ).relu();
        }
        let pooled = GlobalAveragePooling2D().apply(MaxPooling2D().apply(x));
        let model = Model(image, Dense(3, #{ activation: "softmax" }).apply(pooled));
        model.compile(#{
            optimizer: Adam(0.01), loss: "sparse_categorical_crossentropy", precision: precision
        });
        model
    }
    let y = arange(3).tile([30]);
    let x = random_normal([90, 12, 12, 3]) + one_hot(y, 3).reshape([90, 1, 1, 3]);
    let options = #{ batch_size: 64, epochs: 2, verbose: 0 };"#;

fn numbers(outcome: Outcome) -> Vec<f64> {
    outcome
        .succeeds()
        .stdout
        .split_whitespace()
        .map(|word| word.parse().unwrap())
        .collect()
}

fn limited(bytes: f64, script: &str) -> Outcome {
    run(&["--memory-limit", &bytes.floor().to_string(), "-e", script])
}

#[test]
fn the_plan_is_the_peak_with_every_option_that_takes_memory() {
    let fits = [
        "x, y",
        "x, y, #{ batch_size: 7, validation_split: 0.3, epochs: 2, class_weight: [1, 2, 3] }",
        "x, y, #{ batch_size: 4, validation_data: [x, y], validation_batch_size: 90, \
         shuffle: false }",
        "x, y, #{ epochs: 3, callbacks: [EarlyStopping(#{ monitor: \"loss\", \
            restore_best_weights: true }), ReduceLROnPlateau(#{ monitor: \"loss\" }), \
            LearningRateScheduler(|epoch, rate| rate / 2)] }",
        "dataset(x, y, #{ batch_size: 50, shuffle: true }), #{ epochs: 2 }",
    ];
    for (fit, precision) in fits
        .iter()
        .zip(["float32", "mixed_bfloat16"].iter().cycle())
    {
        let script = format!(
            "{RESIDUAL}
            let model = residual(2, {precision:?});
            let data = memory().bytes;
            for again in 0..2 {{
                reset_peak();
                let plan = model.plan({fit});
                model.fit({fit});
                print(
                    `${{memory().peak_bytes - data - plan.total}} \
                     ${{plan.weights - 4 * model.count_params()}}`
                );
                print(plan.weights + plan.optimizer + plan.workspace - plan.total);
            }}"
        );
        assert_eq!(numbers(eval(&script)), [0.0; 6], "for {fit}");
    }
}

#[test]
fn a_step_can_be_planned_with_no_data_and_is_in_the_summary() {
    assert_prints(
        SMALL_MODEL,
        &[
            (
                "model.plan(#{ batch_size: 16 }) == model.plan(x, y, #{ shuffle: false })",
                "true",
            ),
            (
                "model.plan(generator(|step| [x, y], #{ steps: 2 })).weights",
                "16",
            ),
            (
                "model.plan(#{ batch_size: 1000 }).workspace > model.plan().workspace",
                "true",
            ),
        ],
    );
    let summary = eval(&format!("{SMALL_MODEL} model.summary();"))
        .succeeds()
        .stdout;
    assert!(
        summary.contains("Training in batches of 32: ")
            && summary.contains("(weights 16 B, optimizer state 8 B, ")
    );
    assert_errors(
        SMALL_MODEL,
        &[
            (
                "model.plan(#{ epochs: 3 })",
                &["only batch_size, not epochs"],
            ),
            (
                "model.plan(#{ batch_size: 0 })",
                &["batch_size must be from 1"],
            ),
            (
                "Sequential([Input([3]), Dense(1)]).plan()",
                &["not been compiled"],
            ),
            (
                "let m = Sequential([Input([(), 3]), GRU(1)]);
                m.compile(#{ loss: \"mse\" });
                m.plan()",
                &["open"],
            ),
        ],
    );
}

#[test]
fn a_model_far_larger_than_the_machine_is_planned_and_refused() {
    let script =
        "let model = Sequential([Input([1000]), Dense(10000000), Dense(10000000), Dense(1000)]);
        model.compile(#{ optimizer: \"adam\", loss: \"mse\" });
        let plan = model.plan(#{ batch_size: 8 });
        print(`${plan.weights} ${plan.optimizer - 2 * plan.weights} ${memory().peak_bytes}`);";
    eval(script).prints("400080080004000 8 0");
    if cfg!(target_os = "linux") {
        eval(&format!(
            "{script} model.fit(ones([8, 1000]), ones([8, 1000]));"
        ))
        .fails(&[
            "needs 1.2 PB",
            "is free on this machine",
            "not even a batch of one",
            "peak memory: 64.",
        ]);
    }
}

#[test]
fn planning_leaves_no_trace_in_a_saved_model() {
    let folder = Folder::new();
    let save =
        "model.compile(#{ optimizer: \"adam\", loss: \"mse\" }); model.save(\"a.safetensors\");
        model.plan(x, y); model.save(\"b.safetensors\");";
    folder.eval(&format!("{SMALL_MODEL} {save}")).succeeds();
    let [before, after] =
        ["a", "b"].map(|name| std::fs::read(folder.path(&format!("{name}.safetensors"))).unwrap());
    assert_eq!(before, after);
}

#[test]
fn a_fit_that_cannot_run_names_the_holders_and_the_largest_batch() {
    let fit = |data: &str| {
        let script = format!(
            "let hoard = ones([250000]);
            let x = ones([1000, 10]);
            let model = Sequential([Input([10]), Dense(3000, #{{ activation: \"tanh\" }}), \
                Dense(10)]);
            model.compile(#{{ optimizer: \"adam\", loss: \"mse\" }});
            model.fit({data}, callbacks: [LambdaCallback(#{{ \
                on_batch_end: |batch, logs| print(batch) }})] }});"
        );
        limited(6e6, &script)
    };
    for data in [
        "x, x, #{ batch_size: N",
        "generator(|step| [x[0..N], x[0..N]]), #{ steps_per_epoch: 1",
    ] {
        let fit = |size: usize| fit(&data.replace('N', &size.to_string()));
        let refused = fit(1000).fails(&[
            "training in batches of 1000 needs",
            "under the 6.0 MB limit",
            "optimizer state",
        ]);
        let refused = refused.says(&["1.0 MB        1  -e:1"]);
        assert_eq!(refused.stdout, "", "no step ran");
        let largest = refused
            .stderr
            .split("the largest batch that would fit is ")
            .nth(1)
            .unwrap();
        let largest: usize = largest.split_whitespace().next().unwrap().parse().unwrap();
        fit(largest).succeeds();
        if data.starts_with('x') {
            fit(largest + 1).fails(&["out of memory"]);
        }
    }
}

#[test]
fn recomputing_gives_the_same_bits_in_a_third_of_the_workspace_and_says_so_once() {
    for precision in ["float32", "mixed_bfloat16"] {
        let setup = format!(
            "{RESIDUAL} let model = residual(24, {precision:?}); let data = memory().bytes;"
        );
        let sizes = "let plan = model.plan(x, y, options);
            print(`${data + plan.total} ${plan.workspace}`);";
        let [total, workspace] = numbers(eval(&format!("{setup} {sizes}")))[..] else {
            panic!()
        };
        let train = format!(
            "{setup} let planned = model.plan(x, y, options).total; reset_peak();
            print(model.fit(x, y, options).loss);
            print(model.fit(x, y, options).loss);
            print(memory().peak_bytes == data + planned);
            for weight in model.weights {{ print(weight.value.to_array()); }}"
        );
        let usual = eval(&train).succeeds();
        let lean = limited(total - workspace * 2.0 / 3.0, &train).succeeds();
        assert!(
            usual.stdout == lean.stdout && usual.stdout.contains("true"),
            "{precision}"
        );
        let notices = |outcome: &Outcome| outcome.stderr.matches("recomputes activations").count();
        assert_eq!((notices(&usual), notices(&lean)), (0, 1), "{}", lean.stderr);
    }
}

#[test]
fn a_limit_that_is_met_by_running_kernels_one_by_one_is_not_called_recomputing() {
    // One core has no stages to give up.
    if std::thread::available_parallelism().map_or(1, usize::from) < 2 {
        return;
    }
    let setup = r#"let x = random_normal([256, 128]); let y = random_normal([256, 1]);
        let model = Sequential([Input([128]), Dense(128), Dense(128), Dense(128), Dense(1)]);
        model.compile(#{ optimizer: "sgd", loss: "mse" });
        let options = #{ batch_size: 128, verbose: 0 }; let data = memory().bytes;"#;
    let train = format!(
        "{setup} print(data + model.plan(x, y, options).total); print(model.fit(x, y, options).loss[0]);"
    );
    let [total, loss] = numbers(run(&["--threads", "2", "-e", &train]))[..] else {
        panic!()
    };
    let limit = (total - 1.0).to_string();
    let lean = run(&["--threads", "2", "--memory-limit", &limit, "-e", &train]);
    assert!(!lean.stderr.contains("recomputes"), "{}", lean.stderr);
    let [lean_total, lean_loss] = numbers(lean)[..] else {
        panic!()
    };
    assert!(lean_total < total && lean_loss == loss);
}

#[test]
fn mixed_precision_halves_the_activations_and_learns_alike() {
    let script = format!(
        "{RESIDUAL}
        options.epochs = 3;
        for precision in [\"float32\", \"mixed_bfloat16\"] {{
            let model = residual(3, precision);
            let loss = model.fit(x, y, options).loss;
            assert(
                model.predict(x).dtype == \"float32\"
                    && model.weights[0].value.dtype == \"float32\",
                \"types\"
            );
            print(`${{model.plan(x, y, options).workspace}} ${{loss[0]}} ${{loss[-1]}}`);
        }}"
    );
    let [full, first, last, half, mixed_first, mixed_last] = numbers(eval(&script))[..] else {
        panic!()
    };
    assert!(half < 0.6 * full, "{half} of {full}");
    assert!(
        mixed_first != first && (mixed_first - first).abs() < 0.02 * first,
        "{mixed_first}, not {first}"
    );
    assert!(
        last < first / 2.0 && mixed_last < mixed_first / 2.0,
        "{last}, {mixed_last}"
    );
}

#[test]
fn the_precision_is_saved_and_a_wrong_one_is_refused() {
    let script = format!(
        "{RESIDUAL}
        let model = residual(1, \"mixed_bfloat16\");
        model.save(\"m.safetensors\");
        print(
            load_model(\"m.safetensors\").plan() == model.plan()
                && model.plan() != residual(1, \"float32\").plan()
        );"
    );
    Folder::new().eval(&script).prints("true");
    eval(&format!("{RESIDUAL} residual(1, \"mixed_float16\");"))
        .fails(&["precision", "mixed_bfloat16"]);
}
