import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(2),
    RandomTranslation([0.33, 0.33], [-0.6, -0.6], #{ fill_mode: "wrap", fill_value: 0.5 }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/random_translation_wrap.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
