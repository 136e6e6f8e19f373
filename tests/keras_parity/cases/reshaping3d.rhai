import "../check" as check;

let model = Sequential([
    Input([5, 6, 4, 2]),
    Dense(4),
    ZeroPadding3D([[1, 0], [0, 2], [1, 1]]),
    UpSampling3D([2, 1, 2]),
    Cropping3D([[2, 3], [1, 0], [0, 5]]),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/reshaping3d.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
