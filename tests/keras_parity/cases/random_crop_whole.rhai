import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(2),
    RandomCrop(5, 4),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/random_crop_whole.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
