import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3, #{ activation: "sigmoid" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: BinaryFocalCrossentropy() });
check::against_keras(model, load(`${script_dir()}/loss_binary_focal.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
