import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: CategoricalFocalCrossentropy([0.2, 1.0, 0.5], 0.5, #{ from_logits: true, label_smoothing: 0.2 }) });
check::against_keras(model, load(`${script_dir()}/loss_categorical_focal_weighted.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
