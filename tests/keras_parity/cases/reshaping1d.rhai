import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    ZeroPadding1D([2, 1]),
    UpSampling1D(2),
    Cropping1D([3, 1]),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/reshaping1d.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
