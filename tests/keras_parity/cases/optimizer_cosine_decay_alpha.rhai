import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: RMSprop(#{ learning_rate: CosineDecay(0.02, 6, #{ alpha: 0.2 }) }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_cosine_decay_alpha.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
