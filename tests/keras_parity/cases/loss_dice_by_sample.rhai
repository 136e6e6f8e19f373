import "../check" as check;

let model = Sequential([
    Input([4, 3, 2]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3, #{ activation: "sigmoid" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: Dice(#{ axis: [1, 2, 3] }) });
check::against_keras(model, load(`${script_dir()}/loss_dice_by_sample.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
