//! The tensor functions and operators, as scripts see them.

use crate::harness::{assert_errors, assert_prints, eval};

const M: &str = "let m = tensor([[1, 2, 3], [4, 5, 6]]); let v = tensor([3.0, -1.0, 2.0]);";

/// Checks each tensor's type and elements.
#[track_caller]
fn assert_tensors(cases: &[(&str, &str)]) {
    let shown: Vec<String> = cases
        .iter()
        .map(|(tensor, _)| format!("show({tensor})"))
        .collect();
    let cases: Vec<_> = shown
        .iter()
        .zip(cases)
        .map(|(shown, (_, expected))| (shown.as_str(), *expected))
        .collect();
    assert_prints(
        &format!("fn show(t) {{ `${{t.dtype}} ${{t.to_array()}}` }} {M}"),
        &cases,
    );
}

#[test]
fn tensors_are_made_with_the_documented_types() {
    assert_tensors(&[
        ("tensor([1, 2])", "int32 [1, 2]"),
        ("tensor([1, 2.5])", "float32 [1.0, 2.5]"),
        ("tensor([true, false])", "bool [true, false]"),
        ("tensor([])", "float32 []"),
        ("tensor(3, #{ dtype: \"float16\" })", "float16 3.0"),
        ("tensor([v.sum(), v.max()])", "float32 [4.0, 3.0]"),
        ("zeros([2])", "float32 [0.0, 0.0]"),
        ("ones(1, #{ dtype: \"uint8\" })", "uint8 [1]"),
        ("full(#{ value: 7, shape: [1, 1] })", "float32 [[7.0]]"),
        ("eye(2)", "float32 [[1.0, 0.0], [0.0, 1.0]]"),
        ("arange(3)", "int32 [0, 1, 2]"),
        ("arange(5, 0, -2)", "int32 [5, 3, 1]"),
        ("arange(0, 1, 0.5)", "float32 [0.0, 0.5]"),
        ("linspace(0, 1, 3)", "float32 [0.0, 0.5, 1.0]"),
        ("one_hot([1], 3)", "float32 [[0.0, 1.0, 0.0]]"),
        (
            "to_categorical([[1], [0]])",
            "float32 [[0.0, 1.0], [1.0, 0.0]]",
        ),
    ]);
}

#[test]
fn random_tensors_follow_their_options_and_the_seed() {
    let script = "let loose = #{ atol: 0.05 };
        let u = random_uniform([9000], #{ minval: 2, maxval: 4 });
        assert_close([u.min(), u.mean(), u.max()], [2, 3, 4], loose);
        let n = random_normal([9000], #{ mean: 5, stddev: 0.5 });
        assert_close([n.mean(), n.std()], [5, 0.5], loose);
        let i = random_int([9000], -2, 3);
        assert_close([i.min(), i.max()], [-2, 2]);
        assert_close(permutation(50).sort(), arange(50));
        set_seed(7);
        let first = permutation(50);
        set_seed(7);
        assert_close(first, permutation(50));
        assert((first != permutation(50)).any());";
    eval(script).succeeds();
}

#[test]
fn tensors_describe_themselves() {
    assert_prints(
        M,
        &[
            (
                "[m.shape, m.ndim, m.size, m.len(), m.shape.len()]",
                "[[2, 3], 2, 6, 2, 2]",
            ),
            (
                "[m.sum().item(), v.sum().item(), v.any().item()]",
                "[21, 4.0, true]",
            ),
            ("`${m[0]} ${type_of(m)}`", "[1, 2, 3] Tensor"),
            ("arange(2000)", "[   0,    1,    2, ..., 1997, 1998, 1999]"),
            ("Input([(), 4]).shape", "[(), (), 4]"),
        ],
    );
}

#[test]
fn indexing_follows_numpy() {
    assert_tensors(&[
        ("m[-1]", "int32 [4, 5, 6]"),
        ("m[1][0]", "int32 4"),
        ("v[1..]", "float32 [-1.0, 2.0]"),
        ("v[..-1]", "float32 [3.0, -1.0]"),
        ("v[0..=1]", "float32 [3.0, -1.0]"),
        ("v[tensor([2, 0])]", "float32 [2.0, 3.0]"),
        ("v[v > 0]", "float32 [3.0, 2.0]"),
        ("m[m > 4]", "int32 [5, 6]"),
        ("m[[.., 0]]", "int32 [1, 4]"),
        ("m[[1, 1..]]", "int32 [5, 6]"),
        ("m[[.., [2, 0]]]", "int32 [[3, 1], [6, 4]]"),
        ("m[[.., v > 0]]", "int32 [[1, 3], [4, 6]]"),
        ("m[[arange(2), tensor([2, 0])]]", "int32 [3, 4]"),
        ("m.slice(1, 1, 2)", "int32 [[2], [5]]"),
        ("m.take([0], 1)", "int32 [[1], [4]]"),
    ]);
}

#[test]
fn assignment_changes_one_variable_only() {
    assert_tensors(&[
        ("{ let t = m; t[0] = 0; t }", "int32 [[0, 0, 0], [4, 5, 6]]"),
        (
            "{ let t = m; t[1][2] = 9; t }",
            "int32 [[1, 2, 3], [4, 5, 9]]",
        ),
        (
            "{ let t = m; t[[.., 1]] = [7, 8]; t }",
            "int32 [[1, 7, 3], [4, 8, 6]]",
        ),
        (
            "{ let t = m; t[t > 2] = -1; t }",
            "int32 [[1, 2, -1], [-1, -1, -1]]",
        ),
        (
            "{ let t = v; t[1..] += 1; t *= 2; t }",
            "float32 [6.0, 0.0, 6.0]",
        ),
        (
            "{ let t = v; let f = || t[0] = 0; f.call(); t }",
            "float32 [0.0, -1.0, 2.0]",
        ),
        (
            "{ let t = m; for i in 0..2 { t[i] = t[1 - i] + 1; t[i] = t[0]; } t }",
            "int32 [[5, 6, 7], [5, 6, 7]]",
        ),
        ("m", "int32 [[1, 2, 3], [4, 5, 6]]"),
        ("v", "float32 [3.0, -1.0, 2.0]"),
    ]);
}

#[test]
fn what_is_assigned_is_what_reading_then_gives() {
    let script = "
        let whole = arange(120).reshape([4, 5, 6]);
        let indices = [
            -1, 1..3, 3..1, ..=-1, [2, 3], [.., -2], [1, .., 2..], [.., .., 0],
            [1..3, tensor([4, 0]), 5], [tensor([[0], [-1]]), 1],
            [tensor([3, 0]), tensor([[1], [-1]])], whole > 100, whole[[.., .., 0]] < 40,
            [1, tensor([true, false, true, false, true])],
        ];
        for index in indices {
            let old = whole[index];
            let changed = whole;
            changed[index] = -1 - old;
            assert_close(changed[index], -1 - old);
            assert((changed != whole).sum().item() == old.size, `${index}`);
        }
        assert_close(whole, arange(120).reshape([4, 5, 6]));

        let w = Variable([1.0, 2.0]);
        let step = value_and_grad([w], || {
            let t = zeros([3, 2]);
            t[1] = w * w;
            t[[1, 0]] = 7;
            t.sum()
        });
        assert_close(step.grads[0], [0, 4]);";
    eval(script).succeeds();
    assert_errors(
        M,
        &[
            ("m[2] = 0", &["index 2 is out of range", "[2, 3]"]),
            (
                "m[[0, tensor([-4])]] = 0",
                &["index -4 is out of range", "axis 1"],
            ),
            ("m[tensor([0.5])] = 0", &["whole numbers"]),
            ("m[v > 0] = 0", &["mask of shape [3]", "[2, 3]"]),
            ("m[0] = [1, 2]", &["[2]", "[3]"]),
        ],
    );
}

#[test]
fn indexing_makes_nothing_as_large_as_the_tensor() {
    let script = "
        let buffer = #{ rows: zeros([20000, 8]) };
        let x = zeros([20000, 8]);
        let store = |i| x[i] = i;
        reset_peak();
        let before = memory().bytes;
        for i in 0..3 {
            x[i] = i;
            x[i][1] = 5;
            x[[i, 2]] += 1;
            x[i..i + 4] = ones([8]);
            x[tensor([7, i])] = x[[i, 3]];
            x[[tensor([i]), tensor([1])]] = x[[tensor([9]), tensor([2])]];
            buffer.rows[i] = x[[tensor([i]), 0]];
            store.call(i);
        }
        assert(memory().peak_bytes - before < 1000, `${memory().peak_bytes - before} bytes`);";
    eval(script).succeeds();
}

#[test]
fn shapes_change_as_in_numpy() {
    assert_tensors(&[
        ("m.reshape([-1, 2])", "int32 [[1, 2], [3, 4], [5, 6]]"),
        ("m.transpose().flatten()", "int32 [1, 4, 2, 5, 3, 6]"),
        (
            "m.expand_dims(0).transpose([2, 0, 1]).squeeze(1)[0]",
            "int32 [1, 4]",
        ),
        ("m[..1].squeeze()", "int32 [1, 2, 3]"),
        ("tensor([1]).broadcast_to([2, 1])", "int32 [[1], [1]]"),
        ("m[0].pad(1)", "int32 [0, 1, 2, 3, 0]"),
        (
            "tensor([[1]]).pad([[1, 0], [0, 1]], 9)",
            "int32 [[9, 9], [1, 9]]",
        ),
        ("m[0].tile(2)", "int32 [1, 2, 3, 1, 2, 3]"),
        ("m.flip(1)", "int32 [[3, 2, 1], [6, 5, 4]]"),
        ("m.flip()", "int32 [[6, 5, 4], [3, 2, 1]]"),
        (
            "concatenate([m[0], v[..1]])",
            "float32 [1.0, 2.0, 3.0, 3.0]",
        ),
        ("stack([m[0], m[1]], 1)", "int32 [[1, 4], [2, 5], [3, 6]]"),
        ("v.astype(\"uint8\")", "uint8 [3, 0, 2]"),
    ]);
}

#[test]
fn arithmetic_broadcasts_and_promotes() {
    assert_tensors(&[
        ("m + v", "float32 [[4.0, 1.0, 5.0], [7.0, 4.0, 8.0]]"),
        ("10 - m[0] * 2", "int32 [8, 6, 4]"),
        ("m[0] / 2", "float32 [0.5, 1.0, 1.5]"),
        ("-(v ** 2)", "float32 [-9.0, -1.0, -4.0]"),
        ("tensor([255], #{ dtype: \"uint8\" }) + 1", "int32 [256]"),
        ("m @ v + 1", "float32 [8.0, 20.0]"),
        ("matmul(m, m.transpose())[0]", "float32 [14.0, 32.0]"),
        ("!((v > 0) & (v < 3)) | false", "bool [true, true, false]"),
        ("v.clip(0, 2.5)", "float32 [2.5, 0.0, 2.0]"),
        ("maximum(v, 0) + minimum(1, v)", "float32 [4.0, -1.0, 3.0]"),
        ("where(v > 0, v, 0)", "float32 [3.0, 0.0, 2.0]"),
        (
            "(v / 2).round() + (v / 2).floor()",
            "float32 [3.0, -1.0, 2.0]",
        ),
        (
            "v.square().sqrt() - v.abs() + v.sign()",
            "float32 [1.0, -1.0, 1.0]",
        ),
        ("relu(v)", "float32 [3.0, 0.0, 2.0]"),
    ]);
    let identities = "assert_close(v.exp().log(), v);
        assert_close(v.sin() ** 2 + v.cos() ** 2, ones([3]));
        assert_close(softmax(v), v.exp() / v.exp().sum());
        assert_close(v.log_softmax(), v.softmax().log());
        assert_close(sigmoid(v), 1 / (1 + exp(-v)));
        assert_close(v.tanh(), 2 * sigmoid(2 * v) - 1);";
    eval(&format!("{M} {identities}")).succeeds();
}

#[test]
fn reductions_take_everything_an_axis_or_options() {
    assert_tensors(&[
        ("m.sum()", "int32 21"),
        ("m.mean(0)", "float32 [2.5, 3.5, 4.5]"),
        ("m.max(#{ axis: -1, keepdims: true })", "int32 [[3], [6]]"),
        ("m.min([0, 1])", "int32 1"),
        ("m.std(0) + m.variance(0)", "float32 [3.75, 3.75, 3.75]"),
        ("m.argmax()", "int32 5"),
        ("m.argmin(1)", "int32 [0, 0]"),
        ("(m > 3).any(1)", "bool [false, true]"),
        ("(m > 1).all()", "bool false"),
        ("m.cumsum()", "int32 [1, 3, 6, 10, 15, 21]"),
        ("m.cumsum(0)[1]", "int32 [5, 7, 9]"),
        ("v.sort()", "float32 [-1.0, 2.0, 3.0]"),
        ("v.argsort()", "int32 [1, 2, 0]"),
    ]);
}

#[test]
fn rhais_own_functions_of_the_same_names_still_work() {
    assert_prints(
        "let a = [3, 1]; a.sort(); let b = [0]; b.pad(2, 7);",
        &[(
            "[a, b, abs(-2), max(1, 2), a.len(), 2.5.floor(), a.all(|n| n > 0)]",
            "[[1, 3], [0, 7], 2, 2, 2, 2.0, true]",
        )],
    );
}

#[test]
fn bad_tensor_code_is_told_the_shapes_or_values() {
    assert_errors(
        M,
        &[
            ("m + ones([2])", &["[2, 3]", "[2]"]),
            ("m.matmul(m)", &["[2, 3]"]),
            ("m.reshape([4])", &["[2, 3]"]),
            ("m[2]", &["index 2", "[2, 3]"]),
            ("m[tensor([0, 7])]", &["7"]),
            ("m[[0, 1, 1]]", &["3 axes", "tensor([i, j])"]),
            ("m[0.5]", &["an index must be"]),
            ("m[0] = 0.5", &["int32 cannot hold"]),
            ("m.item()", &["[2, 3]"]),
            ("m & m", &["bool"]),
            ("tensor([[1], [2, 3]])", &["rows must be alike", "[2, 3]"]),
            ("tensor([1, \"2\"])", &["\"2\""]),
            ("tensor([1 << 40])", &["int32"]),
            ("zeros([-1])", &["sizes", "[-1]"]),
            ("arange(0, 1, 0)", &["steps of 0"]),
            ("v.astype(\"float64\")", &["float32"]),
            ("one_hot([3], 3)", &["3"]),
        ],
    );
}

#[test]
fn assertions_fail_on_shape_distance_and_nan() {
    assert_errors(
        M,
        &[
            ("assert(false, \"the message\")", &["error: the message"]),
            ("assert(v > 0)", &["assertion failed"]),
            ("assert(1)", &["true or false"]),
            ("assert_close(v, v.reshape([3, 1]))", &["[3] and [3, 1]"]),
            (
                "assert_close(m, [[1, 2, 3], [4, 5.5, 6]])",
                &["1 of 6", "5.0 and 5.5, at [1, 1]"],
            ),
            (
                "assert_close(1e300, 1e301)",
                &["1e300 is not close to 1e301"],
            ),
            ("assert_close(v.log(), v.log())", &["NaN"]),
            ("assert_close(1, tensor(1) / 0)", &["inf"]),
        ],
    );
    eval("assert_close(100, 101, #{ rtol: 0.01 }); assert_close(0, 0.1, #{ atol: 0.2 });")
        .succeeds();
}
