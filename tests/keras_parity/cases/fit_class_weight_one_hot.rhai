import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3, #{ activation: "softmax" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "categorical_crossentropy", weighted_metrics: ["accuracy"] });
check::against_keras(model, load(`${script_dir()}/fit_class_weight_one_hot.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0, class_weight: #{ "0": 0.5, "1": 3.0, "2": 1.0 }, validation_split: 0.2 });
