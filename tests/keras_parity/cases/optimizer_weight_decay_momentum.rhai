import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: ExponentialDecay(0.1, 3, 0.5), momentum: 0.8, nesterov: true, weight_decay: 0.2, clipnorm: 0.5 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_weight_decay_momentum.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
