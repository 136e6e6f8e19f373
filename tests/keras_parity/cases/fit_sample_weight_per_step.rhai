import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3, #{ activation: "softmax" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "categorical_crossentropy", weighted_metrics: ["accuracy"] });
check::against_keras(model, load(`${script_dir()}/fit_sample_weight_per_step.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
