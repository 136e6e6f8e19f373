import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(CosineDecayRestarts(0.2, 2, #{ m_mul: 0.5, alpha: 0.1 })), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_cosine_restarts.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
