import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(2),
    RandomZoom([0.45, 0.45], #{ fill_mode: "constant" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/random_zoom_constant.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
