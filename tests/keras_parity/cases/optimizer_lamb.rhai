import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: Lamb(#{ learning_rate: 0.02, weight_decay: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_lamb.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
