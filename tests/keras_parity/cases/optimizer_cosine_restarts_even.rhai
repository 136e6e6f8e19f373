import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(CosineDecayRestarts(0.2, 4, #{ t_mul: 1.0 })), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_cosine_restarts_even.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
