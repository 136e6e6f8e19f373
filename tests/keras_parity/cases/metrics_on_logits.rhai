import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(1),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: BinaryCrossentropy(#{ from_logits: true }), metrics: [BinaryAccuracy(#{ name: "accuracy" }), BinaryAccuracy(#{ threshold: 0.0 }), AUC(#{ from_logits: true })] });
check::against_keras(model, load(`${script_dir()}/metrics_on_logits.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
