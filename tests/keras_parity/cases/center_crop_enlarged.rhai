import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(4),
    CenterCrop(6, 9),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/center_crop_enlarged.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
