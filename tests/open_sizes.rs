//! Sizes that an `Input` leaves open, and effects inside recorded functions.

use crate::harness::{Folder, assert_errors, assert_prints, eval, root};

/// Functions of `x`, of shape `[batch, steps, 4]`, which must give in a model what they give on
/// tensors with values.
const FUNCTIONS: &[&str] = &[
    "x.sum(1) / x.shape[1]",
    "x * x.len() + x.size",
    "x + arange(x.shape[1]).expand_dims(1)",
    "x + arange(x.shape[1], 0, -1).expand_dims(1)",
    "x.sum([1, 2]) + arange(2, 3 * x.shape[1], 4).sum()",
    "x * linspace(-1, x.shape[1], x.shape[1]).expand_dims(1)",
    "eye(x.shape[1]).flip(0) @ x",
    "x + ones([x.shape[1], 4]).cumsum(0)",
    "x + full([4], x.shape[1] - 1)",
    "x + table[..x.shape[1]]",
    "x + table[1..=x.shape[1]]",
    "x + table[-x.shape[1]..]",
    "x + table[x.shape[1] % 3]",
    "x.slice(1, x.shape[1] / 2)",
    "x[[.., ..(x.shape[1] + 1) / 2]]",
    "x[[.., x.shape[1] - 1]]",
    "x[[.., -x.shape[1] / 2..]]",
    "x[[.., ..min(x.shape[1], 3)]]",
    "x[[arange(x.len()), x.sum(2).argmax(1)]]",
    "x.reshape([x.shape[0], x.shape[1] * 2, 2])",
    "x.reshape([x.shape[0], 4, -1])",
    "x.reshape([(), 4, x.shape[1]])",
    "x.reshape([-1, 4]).cumsum(1).reshape(x.shape)",
    "x.max(1, #{ keepdims: true }).tile([1, x.shape[1], 1])",
    "x.max(1, #{ keepdims: true }).broadcast_to(x.shape)",
    "x.pad([[0, 0], [0, max(8 - x.shape[1], 0)], [0, 0]])",
    "one_hot(x.argmax(1), x.shape[1])",
    "x / sqrt(x.shape[1]) + 0.5 * x.shape[1] - 1.0 / x.shape[1].to_float() + x.shape[1] ** 2",
    "where(x.shape[1] > 4, x, -x).clip(-9, x.shape[1])",
    "x + tensor(x.shape).sum()",
    "x.slice(1, x.shape[1] - min(x.shape[1], 4))",
    "x.pad([[0, 0], [0, max(x.shape[1], 8) - x.shape[1]], [0, 0]])",
    "x + (8 - x.shape[1]) / 3 + 10 * ((8 - x.shape[1]) % 3) + 100 * (23 / (x.shape[1] - 8))",
    "x + table[12 - x.shape[1]..]",
    "x.slice(1, 0, -(x.shape[1] / 2))",
    "where(x.shape[1] % 2 == 0, x, -x)",
    "{ let y = x[[.., ..4]]; y.sum(1) / y.shape[1] + ones(y.shape).sum(1) }",
    "Lambda(|y| y / y.shape[1]).apply(x[[.., ..8]])",
    "{ let n = 1; for size in x.shape { n *= size; } x / n }",
    "{ let y = concatenate([x, x], 1); y + ones(y.shape).cumsum(1) }",
];

#[test]
fn an_open_size_works_wherever_a_size_or_a_number_does_also_after_saving() {
    for function in FUNCTIONS {
        let script = format!(
            r#"let table = random_normal([12, 4]);
            let f = |x| {function};
            let input = Input([(), 4]);
            let plain = Model(input, f.call(input));
            let wrapped = Sequential([Input([(), 4]), Lambda(f)]);
            plain.save("plain.safetensors");
            for model in [plain, wrapped, load_model("plain.safetensors")] {{
                for shape in [[2, 7, 4], [3, 2, 4], [1, 10, 4]] {{
                    let x = random_normal(shape);
                    assert(model.apply(x).shape == f.call(x).shape);
                    assert_close(model.apply(x), f.call(x));
                    assert_close(model.predict(x), f.call(x));
                }}
            }}"#
        );
        let outcome = Folder::new().eval(&script);
        assert_eq!(outcome.code, Some(0), "{function}: {}", outcome.stderr);
    }
}

#[test]
fn an_open_size_prints_as_nothing_and_equals_it() {
    assert_prints(
        "let x = Input([(), 4]); let n = x.shape[1];",
        &[
            ("x.shape", "[(), (), 4]"),
            (
                "[n == (), () == n, n != (), n == 4, n != 4]",
                "[true, true, false, false, true]",
            ),
            (
                "[x.shape == [(), (), 4], x.shape == (x * 2).shape, x.shape.contains(())]",
                "[true, true, true]",
            ),
            (
                "[n + 1, n - n, 4 * n / n, type_of(n)]",
                r#"[(), 0, 4, "()"]"#,
            ),
            ("Input(x.shape.extract(1)).shape", "[(), (), 4]"),
            (
                "Dropout(0.5, #{ noise_shape: [x.shape[0], 1, 4] }).apply(x).shape",
                "[(), (), 4]",
            ),
            ("x[[.., ..3]].shape", "[(), 3, 4]"),
            (
                "#{ shape: x[[.., ..3]].shape }.to_json()",
                r#"{"shape":[null,3,4]}"#,
            ),
            (
                "{ let m = x[[.., ..3]].shape[1]; let all = []; for i in 0..m { all += i; } \
                 [all, m == 3, m > 2, m + 1, Dense(m).apply(x).shape] }",
                "[[0, 1, 2], true, true, 4, [(), (), 3]]",
            ),
        ],
    );
}

#[test]
fn each_open_size_is_that_of_its_own_axis() {
    eval(
        r#"let x = Input([(), 1]);
        let pooled = MaxPooling1D(2).apply(x);
        let mean = pooled.sum([1, 2]) / ones(pooled.shape).sum([1, 2]);
        assert_close(Model(x, mean).predict(ones([1, 8, 1])), [1]);
        assert_close(
            Model(x, x.sum([1, 2]) * 0 + ones([x.shape[1]]).sum()).predict(ones([2, 7, 1])), [7, 7]
        );

        let shape = x.shape;
        let counted = Lambda(|y| y + ones(shape).cumsum(1)).apply(x);
        assert_close(Model(x, counted).predict(zeros([1, 3, 1])).flatten(), [1, 2, 3]);

        let image = Input([(), (), 1]);
        let small = Conv2D(2, 3, 2, "same").apply(image);
        for noise in [random_normal(small.shape), random_normal([(), (), (), 2])] {
            assert(Model(image, small + noise).predict(ones([1, 8, 5, 1])).shape == [1, 4, 3, 2]);
        }

        let states = [zeros([(), 8]), zeros([(), 8])];
        let steps = LSTM(8, #{ return_sequences: true }).apply(x, #{ initial_state: states });
        assert(Model(x, steps).predict(ones([2, 5, 1])).shape == [2, 5, 8]);

        let model = Model(x, Dense(1).apply(x));
        model.compile("sgd", |y, p| ones([(), (), 1]).sum([1, 2]) + 0 * p.sum([1, 2]));
        assert_close(model.evaluate(ones([2, 5, 1]), ones([2, 5, 1])).loss, 5);

        let a = Input([()]);
        let b = Input([()]);
        let both = Model([a, b], a.sum(1) * b.shape[1] + b.sum(1) * 0);
        assert_close(both.predict([ones([2, 3]), ones([2, 5])]), [15, 15]);

        let order = Model(a, a * 0 + permutation(a.shape[1])).predict(ones([1, 50]));
        assert_close(order.sort(1)[0], arange(50));
        let picks = Model(a, a * 0 + random_int(a.shape, 0, a.shape[1])).predict(ones([30, 5]));
        assert_close([picks.min(), picks.max()], [0, 4]);"#,
    )
    .succeeds();
}

#[test]
fn every_kind_of_layer_takes_open_lengths() {
    eval(
        r#"fn check(open, shapes, layers) {
            for layer in layers {
                let input = Input(open);
                let model = Model(input, layer.apply(input, #{ training: true }));
                for shape in shapes {
                    let real = model.predict(random_normal(shape)).shape;
                    assert(real == layer.apply(random_normal(shape)).shape);
                    for (size, axis) in model.output.shape {
                        assert(size == () || size == real[axis]);
                    }
                }
            }
        }
        check([(), (), 4], [[2, 7, 9, 4], [3, 12, 6, 4]], [
            Conv2D(2, 3, 2), Conv2DTranspose(2, 3, 2), DepthwiseConv2D(3, #{ depth_multiplier: 2 }),
            AveragePooling2D(3, 2, "same"), Cropping2D([[1, 2], [0, 1]]), ZeroPadding2D(),
            UpSampling2D(),
            UpSampling2D(2, #{ interpolation: "bilinear" }), Resizing(5, 5), RandomFlip(),
            RandomRotation(0.2),
            RandomTranslation(0.1, 0.1), SpatialDropout2D(0.5), GaussianNoise(1), Dropout(0.5),
            Flatten(),
            BatchNormalization(), GroupNormalization(2), Reshape([-1, 2]), Permute([2, 1, 3]),
            TimeDistributed(Conv1D(3, 2)), TimeDistributed(LSTM(3)),
        ]);
        check([(), 4], [[2, 7, 4], [3, 12, 4]], [
            LSTM(3, #{ return_sequences: true, dropout: 0.1, recurrent_dropout: 0.1 }),
            GRU(3, "relu"),
            Bidirectional(SimpleRNN(3, #{ return_sequences: true })),
            Conv1D(2, 3, #{ padding: "causal" }),
            Lambda(
                |x| MultiHeadAttention(2, 3, #{ dropout: 0.1 }).apply([x, x], #{
                    use_causal_mask: true
                })
            ),
            Lambda(|x| Dot(2).apply([x, x])), UpSampling1D(3), GlobalAveragePooling1D(),
        ]);"#,
    )
    .succeeds();
}

#[test]
fn a_loss_that_divides_by_the_batch_size_has_that_of_each_batch() {
    eval(
        r#"let model = Sequential([Input([3]), Dense(2)]);
        let x = random_normal([45, 3]); let y = random_normal([45, 2]);
        model.compile("sgd", "mse");
        let expected = model.evaluate(x, y).loss;
        model.compile("sgd", |y, p| (y - p).square().sum() / (p.shape[0] * 2));
        assert_close(model.evaluate(x, y).loss, expected);"#,
    )
    .succeeds();
}

#[test]
fn a_size_that_cannot_be_known_is_an_error() {
    assert_errors(
        "let image = Input([(), ()]); let other = Input([()]);",
        &[
            (
                "Model(image, image + ones([(), ()]).sum())",
                &["could stand for 2 open lengths", "x.shape[1]"],
            ),
            (
                "Model(other, other / image.shape[1])",
                &["cannot be worked out from its inputs"],
            ),
            ("if other.shape[1] > 3 { print(1) }", &["not true or false"]),
            (
                "for i in 0..other.shape[1] { print(i) }",
                &["a loop cannot run to an open size"],
            ),
            (
                "let n = other.shape[0]; Lambda(|t| t / n).apply(other.reshape([-1, 1]))",
                &["cannot be worked out from its inputs"],
            ),
            (
                "let b = Input([()]); let c = other + b; \
                 Model([other, b], c / c.shape[1]).predict([[[1.0]], ones([1, 5])])",
                &["of 1 was broadcast to 5"],
            ),
            (
                "Model(other, other * Activation(\"sigmoid\").apply(Variable([1.0])))",
                &["computed from weights outside the model"],
            ),
            ("other.shape[1] / 0", &["divided by zero"]),
            ("Dense(other.shape[1])", &["units", "()"]),
            ("other + other[[.., 1..]]", &["[(), ()]", "broadcast"]),
            (
                "let t = zeros([4]); t[other.shape[1]] = 1",
                &["cannot be indexed by an open size"],
            ),
            (
                "Model(other, other + zeros([5])[..other.shape[1]]).predict(ones([1, 6]))",
                &["[1, 6] and [5]"],
            ),
        ],
    );
}

#[test]
fn an_effect_in_a_custom_function_happens_at_each_call_or_is_refused() {
    assert_errors(
        "let w = Variable(1.0); fn wrap(f) { Sequential([Input([1]), Lambda(f)]) }",
        &[
            ("wrap(|x| { w.assign(w + 1); x })", &["cannot assign"]),
            ("wrap(|x| { w.assign(2.0); x })", &["cannot assign"]),
            ("wrap(|x| x * w.item())", &["no values", "recorded once"]),
            (
                "wrap(|x| if random_uniform([]).item() > 0.5 { x } else { -x })",
                &["recorded once"],
            ),
            (
                "wrap(|x| x + permutation(1))",
                &["same on every call", "argsort"],
            ),
            (
                "let m = wrap(|x| x * w);
                m.compile(\"sgd\", |y, p| { w.assign(0.0); y - p });
                m.fit([[1.0]], [[1.0]])",
                &["cannot assign"],
            ),
        ],
    );
    eval(
        r#"let long = |x| {
            let noise = random_normal([3]);
            for i in 0..600 { noise += 0; }
            x + noise
        };
        let model = Sequential([Input([3]), Lambda(long)]);
        assert((model.predict(zeros([1, 3])) != model.predict(zeros([1, 3]))).all());

        let own = Sequential([Input([3]), Lambda(|x| x @ Variable(random_normal([3, 2]) * 0.1))]);
        assert(own.count_params() == 6);
        let gain = Variable(0.0);
        let captured = gain.exp();
        let scaled = Lambda(|x| x * (captured * tensor([1.0, 2.0])) + 2.220446049250313e-16);
        assert(Sequential([Input([2]), scaled]).count_params() == 1);
        assert_close(own.predict(eye(3)), own.weights[0]);"#,
    )
    .succeeds();
}

/// Written by the first release, in which `null` stood for any open size.
#[test]
fn a_stored_model_whose_shapes_have_null_keeps_its_meaning() {
    let path = root().join("tests/fixtures/model_v1_open_sizes.safetensors");
    let folder = Folder::new().with("old.safetensors", std::fs::read(path).unwrap());
    let script = r#"load_model("old.safetensors").save("new.safetensors");
        for file in ["old.safetensors", "new.safetensors"] {
            let outputs = load_model(file).predict(ones([3, 5, 2]));
            assert_close(outputs[0], full([3, 10, 2], 31));
            assert(outputs[1].shape == [3, 5, 2] && outputs[1].std().item() > 0.5);
        }"#;
    folder.eval(script).succeeds();
}
