import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    Conv1D(3, 4, #{ strides: 2, padding: "causal" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/conv1d_causal_strided.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
