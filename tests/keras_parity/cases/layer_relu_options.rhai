import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(4),
    ReLU(#{ max_value: 1.0, negative_slope: 0.2, threshold: 0.3 }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/layer_relu_options.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
