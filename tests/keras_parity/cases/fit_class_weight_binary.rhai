import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(1, #{ activation: "sigmoid" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "binary_crossentropy" });
check::against_keras(model, load(`${script_dir()}/fit_class_weight_binary.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0, class_weight: #{ "0": 0.5, "1": 3.0 } });
