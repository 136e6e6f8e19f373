import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: Lion(#{ learning_rate: 0.01, weight_decay: 0.2 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_lion.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
