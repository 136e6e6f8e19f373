import "../check" as check;

let model = Sequential([
    Input([5], #{ dtype: "int32" }),
    Embedding(9, 4, #{ mask_zero: true }),
    Identity(),
    UnitNormalization(),
    GlobalAveragePooling1D(),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/masked_identity.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
