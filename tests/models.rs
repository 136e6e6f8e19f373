//! Models, training and gradients, as scripts see them.

use crate::harness::{SMALL_MODEL, assert_errors, assert_prints, eval};

#[test]
fn a_model_can_be_built_in_each_of_keras_ways() {
    let setup = "let listed = Sequential([Input([4]), Dense(3), Dense(2)]);
        let added = Sequential();
        added.add(Dense(3, #{ inputShape: [4] }));
        added.add(Dense(#{ units: 2 }));
        let x = Input([4]);
        let twice = Dense(4);
        let functional = Model(
            [x], listed.apply(twice.apply(twice.apply(x * 2)) + x), #{ name: \"whole\" }
        );";
    assert_prints(
        setup,
        &[
            (
                "[listed.count_params(), added.count_params(), functional.count_params()]",
                "[23, 23, 43]",
            ),
            (
                "added.layers.map(|layer| layer.name)",
                r#"["dense", "dense_1"]"#,
            ),
            (
                "[functional.name, functional.output.shape, functional.layers[-1].layers.len()]",
                r#"["whole", [(), 2], 2]"#,
            ),
            ("memory().bytes", "0"),
            ("functional.predict(ones([5, 4])).shape", "[5, 2]"),
        ],
    );
}

#[test]
fn fit_gives_a_number_an_epoch_and_evaluate_agrees_with_predict() {
    let setup = format!(
        "{SMALL_MODEL} model.compile(\"sgd\", \"meanSquaredError\", #{{ metrics: [\"mae\"] }});
        let history = model.fit(x, y, #{{ epochs: 3, batchSize: 4, validation_data: [x, y] }});
        let score = model.evaluate(x, y);
        assert_close(score.loss, history.val_loss[-1]);
        assert_close(score.mae, (model.predict(x) - y).abs().mean());
        assert_close(model.apply(x), model.predict(dataset(x, y, #{{ batch_size: 5 }})));"
    );
    assert_prints(
        &setup,
        &[
            (
                "history.keys()",
                r#"["loss", "mae", "val_loss", "val_mae"]"#,
            ),
            (
                "history.loss.len() == 3 && history.loss[2] < history.loss[0]",
                "true",
            ),
        ],
    );
}

#[test]
fn tensors_a_dataset_and_a_generator_train_alike() {
    let script = "let start = model.get_weights();
        model.fit(x, y, #{ epochs: 2, batch_size: 8, shuffle: false });
        let expected = model.get_weights()[0];
        let batches = generator(
            |step| [x[step * 8..step * 8 + 8], y[step * 8..step * 8 + 8]], #{ steps: 2 }
        );
        for data in [dataset(x, y, #{ batch_size: 8 }), batches] {
            model.set_weights(start);
            model.fit(data, #{ epochs: 2 });
            assert_close(model.get_weights()[0], expected);
        }";
    eval(&format!("{SMALL_MODEL} {script}")).succeeds();
}

#[test]
fn callbacks_come_in_order_and_can_steer_the_fit() {
    let script = "let seen = [];
        let watch = LambdaCallback(#{
            on_train_begin: |logs| seen.push(\"begin\"),
            on_epoch_begin: |epoch, logs| seen.push(model.optimizer.learning_rate),
            on_train_batch_end: |batch, logs| seen.push(batch),
            on_epoch_end: |epoch, logs| if epoch == 1 && logs.loss >= 0 {
                model.stop_training = true;
            },
            on_train_end: |logs| seen.push(\"end\"),
        });
        model.optimizer.learning_rate = 0.25;
        let halve = LearningRateScheduler(|epoch, rate| rate / 2);
        print(
            model.fit(x, y, #{ epochs: 9, batch_size: 8, callbacks: [halve, watch] }).learning_rate
        );
        print(seen);";
    eval(&format!("{SMALL_MODEL} {script}"))
        .prints("[0.125, 0.0625]\n[\"begin\", 0.125, 0, 1, 0.0625, 0, 1, \"end\"]");
}

#[test]
fn what_a_closure_throws_during_a_fit_arrives_whole_and_strands_nothing() {
    let script = "model.fit(x, y);
        let held = memory().bytes;
        try {
            model.fit(x, y, #{
                callbacks: [LambdaCallback(#{ on_epoch_end: |epoch, logs| throw 7 })]
            });
        } catch (e) { print(e); }
        try { model.fit(generator(|step| throw 8, #{ steps: 1 })); } catch (e) { print(e); }
        try { value_and_grad(model.weights, || throw 9); } catch (e) { print(e); }
        print(memory().bytes == held);";
    eval(&format!("{SMALL_MODEL} {script}")).prints("7\n8\n9\ntrue");
}

#[test]
fn a_frozen_layer_keeps_its_weights() {
    let script = "let model = Sequential([Input([3]), Dense(2, #{ name: \"base\" }), Dense(1)]);
        model.compile(Adam(), \"mse\");
        model.layers[0].trainable = false;
        let before = model.get_weights();
        model.fit(x, y);
        assert_close(model.get_layer(\"base\").weights[0], before[0], #{ rtol: 0, atol: 0 });
        print([model.trainable_weights.len(), (model.weights[2] != before[2]).all().item()]);";
    eval(&format!("{SMALL_MODEL} {script}")).prints("[2, true]");
}

#[test]
fn dropout_acts_only_in_training() {
    assert_prints(
        "let layer = Dropout(0.5); let x = ones([1, 100]);",
        &[
            ("layer.apply(x).min().item()", "1.0"),
            ("layer.apply(x, #{ training: true }).min().item()", "0.0"),
        ],
    );
}

#[test]
fn a_loop_of_the_scripts_own_finds_the_weights_and_holds_no_graph() {
    let script =
        "let w = Variable(zeros([3, 1])); let optimizer = SGD(0.2).build([w]); let losses = [];
        for i in 0..200 {
            let step = value_and_grad([w], || MeanSquaredError().apply(y, x.matmul(w)));
            optimizer.apply(step.grads);
            losses.push(step.value);
        }
        assert_close(w.value, [[1], [-2], [0.5]], #{ atol: 1e-3 });
        let held = memory().bytes; losses.clear(); let freed = held - memory().bytes;
        w.assign(ones([3, 1])); print([freed, w.sum().item()]);";
    eval(&format!("{SMALL_MODEL} {script}")).prints("[800, 3.0]");
}

#[test]
fn verbose_decides_what_is_reported() {
    let stderr = |calls: &str| eval(&format!("{SMALL_MODEL} {calls}")).prints("").stderr;
    assert_eq!(
        stderr("model.fit(x, y, #{ verbose: 0 }); model.evaluate(x, y); model.predict(x);")
            .lines()
            .count(),
        1
    );
    assert!(stderr("model.evaluate(x, y, #{ verbose: 1 });").contains(" - loss: "));
}

#[test]
fn mistakes_in_training_say_what_to_do() {
    assert_errors(
        SMALL_MODEL,
        &[
            ("model.fit(x)", &["target"]),
            ("model.fit(x, y[..3])", &["16", "3"]),
            ("model.fit(dataset(x, y), y)", &["y must be left out"]),
            ("model.fit([x, x], y)", &["input"]),
            ("model.fit(x, y, #{ epochs: -1 })", &["epochs", "-1"]),
            ("model.fit(x, y, #{ verbose: 5 })", &["0, 1 or 2"]),
            ("model.fit(x, y, #{ validation_data: x })", &["[x, y]"]),
            ("model.fit(x, y, #{ callbacks: [|| 1] })", &["a callback"]),
            (
                "model.fit(x, y, #{ callbacks: [LambdaCallback(#{ on_epoch_end: |logs| 1 })] })",
                &["|epoch, logs|"],
            ),
            (
                "model.fit(x, y, #{ callbacks: [LearningRateScheduler(|epoch, rate| ())] })",
                &["must be a number"],
            ),
            (
                "model.fit(generator(|step| x, #{ steps: 1 }))",
                &["a generator must give [x, y]"],
            ),
            ("model.compile(\"adm\", \"mse\")", &["Adam"]),
            ("Sequential([Dense(1), 3])", &["must be a layer, not 3"]),
            ("Sequential([Dense(1)]).fit(x, y)", &["compile"]),
            (
                "value_and_grad([1.0], || x.sum())",
                &["a Variable or a tensor"],
            ),
        ],
    );
}
