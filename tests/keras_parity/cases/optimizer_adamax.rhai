import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: Adamax(#{ learning_rate: 0.02, beta_2: 0.9 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_adamax.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
