import "../check" as check;

let model = Sequential([
    Input([3, 2]),
    Flatten(),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::on_windows(model, load(`${script_dir()}/timeseries_windows.safetensors`), #{ sequence_length: 3, batch_size: 4 }, #{ epochs: 2, shuffle: false, verbose: 0 });
