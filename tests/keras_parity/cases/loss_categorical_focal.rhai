import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3, #{ activation: "softmax" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "categorical_focal_crossentropy" });
check::against_keras(model, load(`${script_dir()}/loss_categorical_focal.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
