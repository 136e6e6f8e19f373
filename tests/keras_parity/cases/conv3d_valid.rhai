import "../check" as check;

let model = Sequential([
    Input([5, 6, 4, 2]),
    Dense(4),
    Conv3D(3, [2, 3, 2], #{ activation: "tanh" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/conv3d_valid.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
