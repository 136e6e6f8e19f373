// Fused attention gives what the layer computes when it is asked for its scores, in linear memory.
set_seed(1);
let x = random_normal([3, 150, 8]);
let is_real = arange(150) < tensor([[150], [70], [0]]);
let padded = x.with_mask(is_real);
let calls = [
    [x, #{}],
    [x, #{ use_causal_mask: true }],
    [padded, #{ use_causal_mask: true }],
    [x, #{ attention_mask: random_uniform([3, 150, 150]) > 0.5 }],
];
// With dropout, both give zeros to a query that sees nothing.
for layer in [MultiHeadAttention(2, 4, #{ dropout: 0.5 }), GroupQueryAttention(4, 4, 2, #{ dropout: 0.5 })] {
    layer.apply(x, x);
    for arguments in calls {
        let steps = arguments[0];
        let options = arguments[1];
        let fused = value_and_grad(layer.trainable_weights, || layer.apply(steps, steps, options).square().mean());
        let plain = value_and_grad(layer.trainable_weights, || {
            layer.apply(steps, steps, options + #{ return_attention_scores: true })[0].square().mean()
        });
        assert_close(fused.value, plain.value);
        for (gradient, index) in fused.grads { assert_close(gradient, plain.grads[index]); }
    }
}

// Dropout keeps the mean, and draws anew at each call.
let heads = random_normal([2, 400, 2, 4]);
let values = ones(heads.shape);
let dropped = dot_product_attention(heads * 0, heads, values, #{ dropout: 0.5 });
assert((dropped.mean() - 1).abs() < 0.01);
assert(dropped.std() > 0.02);
assert((dropped != dot_product_attention(heads * 0, heads, values, #{ dropout: 0.5 })).any());

fn workspace(steps) {
    let ids = Input([steps]);
    let x = Embedding(100, 32, #{ mask_zero: true }).apply(ids);
    let model = Model(ids, MultiHeadAttention(4, 8, #{ dropout: 0.1 }).apply(x, x, #{ use_causal_mask: true }));
    model.compile("sgd", "mse");
    model.plan(#{ batch_size: 4 }).workspace
}
assert(workspace(8192) < 2.1 * workspace(4096));
assert(workspace(8192) < 100_000_000);
