import "../check" as check;

let model = Sequential([
    Input([5], #{ dtype: "int32" }),
    Embedding(9, 4, #{ mask_zero: true }),
    Sequential([Dense(3), SimpleRNN(3, #{ return_sequences: true })]),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/masked_nested_model.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
