import "../check" as check;

let model = Sequential([
    Input([3, 2]),
    Dense(4),
    Conv1DTranspose(3, 4, #{ strides: 2, padding: "same" }),
    Conv1DTranspose(2, 3, #{ strides: 2 }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/conv1d_transpose.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
