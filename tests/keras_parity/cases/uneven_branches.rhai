import "../check" as check;

let x = Input([6]);
let other = Input([2]);
let near = Dense(2).apply(x);
let side = Dense(3).apply(other);
let far = Dense(4).apply(x);
let farther = Dense(5).apply(far);
let both = Concatenate().apply([side, farther, near]);
let y = Dense(1, #{ name: "late" }).apply(both);
let early = Dense(6, #{ name: "early" }).apply(far);
let model = Model([x, other], [early, y]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/uneven_branches.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
