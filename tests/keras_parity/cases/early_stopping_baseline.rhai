import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse", metrics: ["mae"] });
check::against_keras(model, load(`${script_dir()}/early_stopping_baseline.safetensors`), #{ batch_size: 4, epochs: 12, shuffle: false, verbose: 0, validation_split: 0.3, callbacks: [EarlyStopping("val_mae", #{ patience: 3, baseline: 0.1, start_from_epoch: 2 })] });
