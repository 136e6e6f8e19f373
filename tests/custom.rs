//! Models beyond a plain stack: several inputs and outputs, functions of the script's own, and
//! weighting.

use crate::harness::{SMALL_MODEL, assert_errors, assert_prints, eval};

const TWO_HEADS: &str = "let a = Input([3]);
    let b = Input([2]);
    let both = Concatenate().apply([a, b]);
    let model = Model([a, b], [
        Dense(1, #{ name: \"size\" }).apply(both),
        Dense(2, \"softmax\", #{ name: \"kind\" }).apply(both)
    ]);
    let x = [random_normal([10, 3]), random_normal([10, 2])];
    let size = x[0].sum(1);
    let kind = x[1].argmax(1);";

#[test]
fn outputs_take_their_losses_and_targets_in_order_or_by_name() {
    let script = "
        model.compile(#{
            loss: [\"mse\", \"sparse_categorical_crossentropy\"],
            loss_weights: [0.5, 2],
            metrics: [[], [\"accuracy\"]]
        });
        let listed = model.evaluate(x, [size, kind]);
        model.compile(#{
            loss: #{ kind: \"sparse_categorical_crossentropy\", size: \"mse\" },
            loss_weights: #{ kind: 2, size: 0.5 },
            metrics: #{ kind: \"accuracy\" }
        });
        assert(listed == model.evaluate(x, #{ y: #{ kind: kind, size: size } }));
        let outputs = model.predict(x);
        assert_close(
            listed.loss,
            0.5 * (outputs[0].flatten() - size).square().mean()
                - 2 * outputs[1][[arange(10), kind]].log().mean()
        );
        print(model.fit(generator(|step| [x, [size, kind]], #{ steps: 1 })).keys());";
    eval(&format!("{TWO_HEADS} {script}"))
        .prints(r#"["kind_accuracy", "kind_loss", "loss", "size_loss"]"#);
}

#[test]
fn a_mismatch_with_the_outputs_names_them() {
    assert_errors(
        TWO_HEADS,
        &[
            (
                "model.compile(#{ loss: #{ knid: \"mse\" } })",
                &["no such output", "did you mean kind?"],
            ),
            (
                "model.compile(#{ loss: [\"mse\"] })",
                &["[\"size\", \"kind\"]"],
            ),
            (
                "model.compile(#{ loss: \"mse\", metrics: [\"mae\"] })",
                &["an entry for each"],
            ),
            (
                "model.compile(#{ loss: \"mse\", loss_weights: 2 })",
                &["an entry for each"],
            ),
        ],
    );
}

#[test]
fn functions_are_recorded_once_and_right_at_every_batch_size() {
    let script = "fn worst(y_true, y_pred) { (y_true - y_pred).abs().max(-1) }
        let calls = 0;
        let scale = Variable(ones([1]));
        let model = Sequential([Input([3]), Dense(1), Lambda(|h| { calls += 1; h * scale })]);
        let metrics = [worst, #{ name: \"bias\", function: |y_true, y_pred| y_pred - y_true }];
        model.compile(#{
            optimizer: SGD(0.05),
            loss: |y_true, y_pred| (y_true - y_pred).square().mean(-1),
            metrics: metrics
        });
        model.fit(x, y, #{ batch_size: 5, epochs: 2 });
        let errors = model.predict(x) - y;
        for size in [1, 5, 16] {
            let score = model.evaluate(x, y, #{ batch_size: size });
            assert_close(tensor([score.loss, score.worst, score.bias]), [
                errors.square().mean(), errors.abs().mean(), errors.mean()
            ]);
        }
        print([calls, model.weights.len(), scale.item() != 1]);";
    eval(&format!("{SMALL_MODEL} {script}")).prints("[1, 3, true]");
}

#[test]
fn a_mistake_in_a_recorded_function_is_shown_at_its_own_line() {
    assert_errors(
        SMALL_MODEL,
        &[
            (
                "let layer = Lambda(|h|\nh.item());\nlayer.apply(Input([1]))",
                &["--> -e:3", "no values"],
            ),
            (
                "model.compile(#{ loss: |y_true, y_pred|\nnothing() });\nmodel.fit(x, y)",
                &["--> -e:3", "nothing"],
            ),
            (
                "model.compile(#{ loss: |y_pred| y_pred }); model.fit(x, y)",
                &["|y_true, y_pred|"],
            ),
        ],
    );
}

#[test]
fn a_model_whose_loss_captures_it_is_still_freed() {
    let script = "assert_no_leak(4, |round| {
        let model = Sequential();
        model.add(Dense(1, #{ input_dim: 2 }));
        model.compile(#{
            loss: |y_true, y_pred| (y_pred - y_true).sum(-1) + model.weights[0].square().sum()
        });
        model.fit(ones([4, 2]), ones([4, 1]), #{ verbose: 0 });
    });";
    eval(script).succeeds();
}

#[test]
fn apply_takes_states_masks_and_attention_arguments() {
    assert_prints(
        "let x = random_normal([2, 4, 3]);
        let lstm = LSTM(5, #{ return_state: true });
        let first = lstm.apply(x[[.., ..2]]);
        assert_close(
            lstm.apply(x[[.., 2..]], #{ initial_state: first.extract(1) })[0], lstm.apply(x)[0]
        );
        let attention = MultiHeadAttention(2, 3);
        let causal = attention.apply(x, x, #{
            use_causal_mask: true, return_attention_scores: true
        });
        let mask = (arange(4).expand_dims(1) >= arange(4)).broadcast_to([2, 4, 4]);
        assert_close(attention.apply(x, #{ value: x, key: x, attention_mask: mask }), causal[0]);",
        &[(
            "[first.len(), causal[1].shape, causal[1][[0, 0, 0]].to_array()]",
            "[3, [2, 2, 4, 4], [1.0, 0.0, 0.0, 0.0]]",
        )],
    );
}

#[test]
fn class_weights_sample_weights_and_single_steps_agree() {
    let script = "let x = random_normal([8, 3]);
        let y = x.argmax(1);
        let weights = tensor([1, 3, 0.5])[y];
        let model = Sequential([Input([3]), Dense(3, \"softmax\")]);
        model.compile(SGD(0.5), \"sparse_categorical_crossentropy\");
        let start = model.get_weights();
        let by_class = #{ \"1\": 3, \"2\": 0.5 };
        let ends = [];
        for train in [
            || model.fit(x, y, #{ sample_weight: weights }),
            || model.fit(x, y, #{ class_weight: by_class }),
            || model.fit(dataset(x, y, weights)), || model.train_on_batch(x, y, weights),
            || model.train_on_batch(x, y, #{ class_weight: by_class }), || model.fit(x, y),
        ] { model.set_weights(start); train.call(); ends.push(model.get_weights()[0]); }
        let first = ends[0];
        print(ends.map(|end| (end - first).abs().max().item() < 1e-6));";
    eval(script).prints("[true, true, true, true, true, false]");
}

#[test]
fn windows_follow_their_stride_and_sampling_rate() {
    let script = "let input = Input([2]);
        let same = Model(input, input * 1);
        let series = arange(8.0);
        let windows = timeseries_dataset_from_array(series, series, 2, #{
            sequence_stride: 3, sampling_rate: 2
        });
        print(same.predict(windows).to_array());";
    eval(script).prints("[[0.0, 2.0], [3.0, 5.0]]");
}

#[test]
fn the_engines_callbacks_and_schedules_work_from_scripts() {
    let script = "
        let stop = EarlyStopping(#{ monitor: \"loss\", min_delta: 1000, patience: 2, verbose: 1 });
        print([0, 1].map(|turn| model.fit(x, y, #{ epochs: 9, callbacks: [stop] }).loss.len()));
        print(ExponentialDecay(0.5, 1, 0.5).apply(2).item());";
    eval(&format!("{SMALL_MODEL} {script}"))
        .prints("[3, 3]\n0.125")
        .says(&["stopping"]);
}

#[test]
fn a_warning_shows_even_when_the_fit_is_silent() {
    let script = "let model = Sequential([Input([1]), Dense(2, \"softmax\")]);
        model.compile(\"sgd\", \"sparse_categorical_crossentropy\");
        model.fit(ones([4, 1]), [0, 0, 1, 1], #{ validation_split: 0.5, verbose: 0 });";
    eval(script)
        .succeeds()
        .says(&["warning: ", "validation_split"]);
}

#[test]
fn inf_and_nan_are_there_unless_the_script_has_its_own() {
    assert_prints(
        "let f = || -inf;",
        &[(
            "[f.call(), nan.is_nan(), { let inf = 1; inf }]",
            "[-inf, true, 1]",
        )],
    );
}
