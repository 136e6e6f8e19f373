import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: |y, p| maximum(0.8 * (y - p), 0.2 * (p - y)).mean(-1), metrics: [#{ name: "largest_error", function: |y, p| (y - p).abs().max(-1) }] });
check::against_keras(model, load(`${script_dir()}/loss_custom.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
