import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    ELU(0.5),
    Softmax(#{ axis: 1 }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/layer_elu_softmax.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
