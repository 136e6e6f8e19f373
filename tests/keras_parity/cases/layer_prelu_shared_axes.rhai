import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(4),
    PReLU(#{ shared_axes: [1, 2] }),
    PReLU(#{ shared_axes: [2] }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/layer_prelu_shared_axes.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
