import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3, #{ activation: "softmax" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "categorical_crossentropy", metrics: [F1Score("macro"), FBetaScore("weighted", 2.0), FBetaScore("micro", 0.5, 0.3, #{ name: "above" }), OneHotIoU(3, [0, 2]), OneHotMeanIoU(3)] });
check::against_keras(model, load(`${script_dir()}/metrics_f_scores.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
