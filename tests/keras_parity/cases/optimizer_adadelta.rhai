import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: Adadelta(#{ learning_rate: 1.0, epsilon: 0.0001 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_adadelta.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
