import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(4),
    Sequential([Dense(3, #{ trainable: false }), BatchNormalization(#{ trainable: false }), Dense(5)]),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/nested_frozen_model.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
