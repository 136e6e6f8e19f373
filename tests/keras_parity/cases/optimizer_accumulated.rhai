import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: AdamW(0.02, #{ weight_decay: 0.3, clipnorm: 0.3, gradient_accumulation_steps: 2 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_accumulated.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
