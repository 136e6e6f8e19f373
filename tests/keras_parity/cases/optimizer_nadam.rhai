import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: Nadam(#{ learning_rate: 0.02 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_nadam.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
