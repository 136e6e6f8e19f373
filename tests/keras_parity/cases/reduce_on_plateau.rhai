import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse", metrics: ["mae"] });
check::against_keras(model, load(`${script_dir()}/reduce_on_plateau.safetensors`), #{ batch_size: 4, epochs: 12, shuffle: false, verbose: 0, validation_split: 0.3, callbacks: [ReduceLROnPlateau(#{ factor: 0.5, patience: 2, min_delta: 0.05, cooldown: 2, min_lr: 0.02 })] });
