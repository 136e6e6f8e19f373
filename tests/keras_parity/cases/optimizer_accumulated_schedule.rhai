import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(ExponentialDecay(0.2, 2, 0.5), #{ momentum: 0.5, use_ema: true, gradient_accumulation_steps: 4 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_accumulated_schedule.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
