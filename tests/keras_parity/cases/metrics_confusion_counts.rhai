import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(1, #{ activation: "sigmoid" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "binary_crossentropy", metrics: [TruePositives(), FalsePositives(0.45), TrueNegatives(), FalseNegatives(), F1Score("micro", #{ threshold: 0.45 }), BinaryIoU(), BinaryIoU([1], 0.45, #{ name: "foreground" })] });
check::against_keras(model, load(`${script_dir()}/metrics_confusion_counts.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
