import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(0.1, #{ use_ema: true, ema_momentum: 0.6, ema_overwrite_frequency: 4 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_ema_overwritten.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
