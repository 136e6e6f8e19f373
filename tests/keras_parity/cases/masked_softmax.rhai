import "../check" as check;

let x = Input([5], #{ dtype: "int32" });
let words = Embedding(9, 4, #{ mask_zero: true }).apply(x);
let kept = Lambda(|x| x > 2).apply(x);
let flat = Flatten().apply(words);
let logits = Dense(5).apply(flat);
let chances = Softmax().apply(logits, #{ mask: kept });
let y = Lambda(|x| x * 2).apply(chances);
let model = Model(x, y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/masked_softmax.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
