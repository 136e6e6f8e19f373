import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(1, #{ activation: "sigmoid" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "binary_crossentropy", metrics: ["acc", "AUC", "precision", "Recall", "mean_absolute_error", "MeanSquaredError", AUC(50, "PR", #{ name: "pr" })] });
check::against_keras(model, load(`${script_dir()}/metrics_by_name.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
