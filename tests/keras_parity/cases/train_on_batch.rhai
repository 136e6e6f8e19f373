import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    BatchNormalization(),
    Dense(3),
]);
model.compile(#{ optimizer: Adam(0.02), loss: "mse", metrics: ["mae"] });
check::batch_by_batch(model, load(`${script_dir()}/train_on_batch.safetensors`));
