// A variational autoencoder squeezes handwritten digits into four numbers, and then draws new ones.
let options = args(#{ epochs: 40 });
const LATENT = 4;

let x = read_csv(`${script_dir()}/data/digits.csv`).drop(["digit"]).to_tensor() / 16;

let image = Input([64]);
let hidden = Dense(64, "relu").apply(image);
let mean = Dense(LATENT).apply(hidden);
let log_variance = Dense(LATENT).apply(hidden);
// The batch size in `mean.shape` is open, so this noise is part of the model and new at every step.
let code = mean + exp(log_variance / 2) * random_normal(mean.shape);
let decoder = Sequential([Input([LATENT]), Dense(64, "relu"), Dense(64, "sigmoid")]);

let model = Model(image, decoder.apply(code));
model.add_loss((mean ** 2 + exp(log_variance) - log_variance - 1).sum(-1).mean() / 2);
model.compile(#{ optimizer: Adam(0.003), loss: |y_true, y_pred| 10 * (y_true - y_pred).square().sum(-1) });
model.fit(x[300..], x[300..], #{ epochs: options.epochs });

let error = (model.predict(x[..300]) - x[..300]).square().mean().item();
let blur = x[..300].variance(0).mean().item();
print(`held-out squared error ${(error * 1000).round() / 1000}, against ${(blur * 1000).round() / 1000} for the average digit`);
assert(error < 0.6 * blur, "the reconstructions should be far better than the average digit");

let drawn = decoder.predict(random_normal([8, LATENT])).reshape([8, 8, 8]).transpose([1, 0, 2]).reshape([8, 64]);
for row in (drawn * 4).round().astype("int32").to_array() {
    print(row.reduce(|line, shade| line + " .:*#"[shade], ""));
}
