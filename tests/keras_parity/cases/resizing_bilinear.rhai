import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(4),
    Resizing(8, 3),
    Resizing(3, 5),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/resizing_bilinear.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
