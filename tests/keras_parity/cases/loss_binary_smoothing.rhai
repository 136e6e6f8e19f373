import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3, #{ activation: "sigmoid" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: BinaryCrossentropy(#{ label_smoothing: 0.2 }), metrics: ["accuracy", "binary_accuracy", "binary_crossentropy", AUC(), Precision(0.4)] });
check::against_keras(model, load(`${script_dir()}/loss_binary_smoothing.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
