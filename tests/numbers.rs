//! Results at the edges: large means and counts, half precision, overflow, logits and masks.

use crate::harness::{assert_errors, assert_prints, eval};

/// A model that predicts its input.
const IDENTITY: &str =
    "let model = Sequential([Input([1]), Dense(1, #{ kernel_initializer: \"ones\" })]);";

#[test]
fn r2_is_accurate_at_any_mean_and_batch_size() {
    let script = r#"
        model.compile(#{ loss: "mse", metrics: [R2Score()] });
        let errors = tensor([[-1.0], [1.0]]).tile([1200, 1]);
        for mean in [0, 311000, -8000000] {
            // The variance is 21. Sorted, the first batch is far from the mean of all.
            let y = (arange(8).tile([300]) * 2.0 + mean).reshape([-1, 1]);
            for y in [y, y.sort(0)] {
                for batch_size in [1, 7, 2400] {
                    let score = model.evaluate(y + errors, y, #{ batch_size: batch_size });
                    assert_close(score.r2_score, 1.0 - 1.0 / 21.0, #{ rtol: 1e-5, atol: 0 });
                }
            }
        }"#;
    eval(&format!("{IDENTITY}{script}")).succeeds();
}

#[test]
fn r2_of_constant_targets_is_one_or_zero() {
    let script = r#"
        model.compile(#{ loss: "mse", weighted_metrics: [R2Score()] });
        for value in [5.1608, 0.1, 123456.7] {
            let y = full([700, 1], value);
            // The first batches have no weight at all.
            for weights in [ones([700]), random_uniform([700]) * (arange(700) > 600)] {
                let options = #{ sample_weight: weights, batch_size: 2 };
                assert(model.evaluate(random_normal([700, 1]), y, options).r2_score == 0.0);
                assert(model.evaluate(y, y, options).r2_score == 1.0);
            }
        }"#;
    eval(&format!("{IDENTITY}{script}")).succeeds();
}

#[test]
fn totals_do_not_drift_when_a_batch_is_small_beside_them() {
    // In float32, the later batches would add nothing to the first.
    let script = r#"
        model.compile(#{
            optimizer: SGD(0.0), loss: "mse", weighted_metrics: ["accuracy", Recall(0.5)]
        });
        let x = concatenate([ones([1, 1]), zeros([9999, 1])]);
        let options = #{
            sample_weight: concatenate([full([1], 2e7), ones([9999])]), batch_size: 1, verbose: 0
        };
        let score = model.evaluate(x, ones([10000]), options);
        let history = model.fit(x, ones([10000]), options + #{ shuffle: false });
        for share in [score.accuracy, score.recall, history.accuracy[0], history.recall[0]] {
            assert_close(share, 2e7 / (2e7 + 9999), #{ rtol: 2e-5, atol: 0 });
        }"#;
    eval(&format!("{IDENTITY}{script}")).succeeds();
}

#[test]
fn a_variance_over_axes_that_are_apart_is_accurate_at_a_large_mean() {
    let script = "let x = (arange(24).reshape([4, 2, 3]) > 0) + 8000000.0;
        assert_close(x.variance([0, 2]), [11.0 / 144.0, 0], #{ rtol: 1e-5, atol: 0 });";
    eval(script).succeeds();
}

#[test]
fn half_precision_is_rounded_once() {
    let script = "
        fn same(a, b) { assert(a.dtype == b.dtype); assert_close(a, b, #{ rtol: 0, atol: 0 }); }
        let functions = [
            |t| t.std(), |t| (t * 64).std(), |t| t.std([0, 2]), |t| t.variance([0, 2]), \
                |t| t.mean([0, 2]), |t| t.sum([0, 2]),
            |t| t.gelu(), |t| t.silu(), |t| t.mish(), |t| t.softsign(), |t| t.hard_sigmoid(), \
                |t| t.leaky_relu(),
            |t| ELU(0.3).apply(t), |t| LeakyReLU(0.01).apply(t), |t| Average().apply([t * 4096, \
                t * 4096, t * 4096]),
            |t| LayerNormalization(#{ center: false, scale: false }).apply(t * 128),
        ];
        for dtype in [\"float16\", \"bfloat16\"] {
            let x = random_uniform([5, 4, 30], #{ minval: -9, maxval: 9 }).astype(dtype);
            for function in functions {
                same(function.call(x), function.call(x.astype(\"float32\")).astype(dtype));
            }
        }
        assert(tensor([0, 600]).astype(\"float16\").std().item() == 300.0);

        // Two over the count is too small for float16 to hold well.
        let w = Variable(tensor([0, 200]).tile([30000]).astype(\"float16\"));
        assert_close(value_and_grad([w], || w.variance()).grads[0][1], 200.0 / 60000, \
            #{ rtol: 5e-4, atol: 0 });";
    eval(script).succeeds();
}

#[test]
fn the_gradient_of_std_is_zero_where_there_is_no_spread() {
    let script = "let w = Variable([[5.1608, 5.1608], [0.0, 2.0]]);
        assert_close(value_and_grad([w], || w.std(1).sum()).grads[0], [[0, 0], [-0.5, 0.5]]);
        assert(`${tensor([nan, 1]).std()}` == `${tensor(nan)}`);";
    eval(script).succeeds();
}

#[test]
fn int32_overflow_is_an_error_everywhere() {
    let setup = "let most = tensor([1, 2147483647]); let least = tensor([1, -2147483648]);";
    let overflows = [
        "most + 1",
        "least - 1",
        "most * 2",
        "most.square()",
        "most ** 2",
        "-least",
        "least.abs()",
        "most.sum()",
        "most.cumsum()",
        "most += most",
    ];
    assert_errors(
        setup,
        &overflows.map(|script| (script, &["does not fit in int32", "float32"][..])),
    );
    assert_prints(
        setup,
        &[
            (
                "[(most - 1 + 1)[1].item(), (tensor(-2) ** 31).item()]",
                "[2147483647, -2147483648]",
            ),
            (
                "{
                    let large = arange(100000);
                    try { large *= 100000; } catch {}
                    large[-1].item()
                }",
                "99999",
            ),
        ],
    );
}

#[test]
fn accuracy_cuts_logits_at_zero() {
    let script = r#"
        let x = tensor([[0.2], [0.4], [-1.0], [3.0]]);
        let loss = BinaryCrossentropy(#{ from_logits: true });
        model.compile(#{ loss: loss, metrics: ["accuracy"] });
        print(model.evaluate(x, tensor([1, 1, 0, 1])).accuracy);"#;
    assert!(
        !eval(&format!("{IDENTITY}{script}"))
            .prints("1.0")
            .stderr
            .contains("warning")
    );
    let script = "model.compile(#{ loss: BinaryCrossentropy(#{ from_logits: true }), \
        metrics: [\"binary_accuracy\"] });";
    eval(&format!("{IDENTITY}{script}")).succeeds().says(&[
        "warning",
        "binary_accuracy",
        "logits",
        "threshold: 0",
    ]);
}

#[test]
fn normalization_works_at_another_rank_than_it_was_adapted_at() {
    let script = "
        let whole = Normalization(#{ axis: () });
        whole.adapt(tensor([10.0, 30.0]));
        assert_close(Sequential([Input([1]), whole]).predict(tensor([[30.0]])), [[1.0]]);
        let each = Normalization();
        each.adapt(tensor([[10.0, 0.0], [30.0, 2.0]]));
        assert_close(
            Sequential([Input([(), 2]), each]).predict(tensor([[[30.0, 0.0]]])), [[[1.0, -1.0]]]
        );
        assert_close(each.apply(tensor([30.0, 0.0])), [1.0, -1.0]);";
    assert!(!eval(script).succeeds().stderr.contains("warning"));
    assert_errors(
        "let each = Normalization();",
        &[
            (
                "each.adapt(random_normal([4, 2])); each.apply(ones([4, 2, 3]))",
                &["shape [2]", "[4, 2, 3]"],
            ),
            (
                "each.adapt(random_normal([4]))",
                &["counts the samples", "axis: ()"],
            ),
        ],
    );
}

#[test]
fn adapting_to_a_constant_feature_warns() {
    eval("Normalization().adapt(tensor([[1.0, 0.1, 7.0], [2.0, 0.1, 7.0], [3.0, 0.1, 7.0]]))")
        .succeeds()
        .says(&["warning", "2 of 3 feature(s) are constant", "feature 1"]);
}

#[test]
fn a_layer_that_loses_a_mask_warns_once() {
    let warnings = |layers: &str| {
        let script = format!(
            "let model = Sequential([
                Input([4]), Embedding(5, 3, #{{ mask_zero: true }}), {layers}
            ]);
            for i in 0..2 {{ model.predict(ones([40, 4])); }}"
        );
        eval(&script)
            .succeeds()
            .stderr
            .matches("padding mask")
            .count()
    };
    for loses in [
        "Conv1D(2, 2), Flatten()",
        "Flatten()",
        "GlobalMaxPooling1D()",
        "Lambda(|x| x * 2)",
    ] {
        assert_eq!(warnings(loses), 1, "for {loses}");
    }
    for heeds in [
        "LSTM(2)",
        "Dense(2), GlobalAveragePooling1D()",
        "Bidirectional(GRU(2))",
        "TimeDistributed(Dense(1))",
    ] {
        assert_eq!(warnings(heeds), 0, "for {heeds}");
    }
}

#[test]
fn tile_gets_empty_shapes_right() {
    assert_prints(
        "",
        &[
            ("zeros([0, 3]).tile([1, 2]).shape", "[0, 6]"),
            ("ones([2, 3]).tile([0, 2]).shape", "[0, 6]"),
            ("ones([2, 0]).tile([2, 3, 4]).shape", "[2, 6, 0]"),
            ("RepeatVector(3).apply(zeros([0, 2])).shape", "[0, 3, 2]"),
        ],
    );
}

#[test]
fn orthogonal_weights_are_orthogonal_at_every_shape() {
    let script = r#"
        for shape in [[3, 3], [16, 64], [17, 17], [300, 300], [100, 400], [333, 170], [1, 5]] {
            let layer = Dense(shape[1], #{ kernel_initializer: Orthogonal(2) });
            layer.apply(ones([1, shape[0]]));
            let q = layer.get_weights()[0];
            let gram = if shape[0] <= shape[1] { q @ q.transpose() } else { q.transpose() @ q };
            assert_close(gram, 4 * eye(gram.len()), #{ rtol: 0, atol: 1e-5 });
        }"#;
    eval(script).succeeds();
}
