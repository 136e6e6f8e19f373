// In PyTorch, the out-of-memory exception holds the step that failed, so a retry inside the handler has
// less room than before. Here the failed fit has let go by the time that the handler runs.
let steps = Input([(), 1], #{ dtype: "uint8" });
let scaled = steps / 255;
let products = scaled @ scaled.transpose([0, 2, 1]);
let model = Model(steps, Dense(1).apply(GlobalAveragePooling1D().apply(products.softmax() @ scaled)));
model.compile(#{ optimizer: "adam", loss: "mse" });

// The products of the third batch's ten million steps would take 400 TB.
let batch = |step| [ones([1, if step < 2 { 8 } else { 10000000 }, 1], #{ dtype: "uint8" }), ones([1, 1])];
assert_no_leak(10, |round| {
    let kind = "";
    try {
        model.fit(generator(batch, #{ steps: 3 }), #{ verbose: 0 });
    } catch (error) {
        kind = error.kind;
        model.fit(generator(batch, #{ steps: 2 }), #{ verbose: 0 });
    }
    assert(kind == "out_of_memory", "the long batch did not fit");
});
