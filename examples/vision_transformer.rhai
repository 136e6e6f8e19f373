// A vision transformer reads handwritten digits. The augmentation is part of the model, and acts only in training.
let options = args(#{ epochs: 30 });
const WIDTH = 32;

fn Patches(size) {
    Lambda(|images| {
        let patches = extract_patches(images, size);
        patches.reshape([images.len(), -1, patches.shape[-1]])
    })
}

fn PatchEncoder(width) {
    Layer(|shape| {
        let project = Dense(width);
        let positions = Embedding(shape[1], width);
        |patches| project.apply(patches) + positions.apply(arange(shape[1]))
    })
}

let table = read_csv(`${script_dir()}/data/digits.csv`);
table = table[permutation(table.len())];
let images = table.drop("digit").to_tensor().reshape([-1, 8, 8, 1]);
let augmentation = Sequential([
    Resizing(12, 12),
    RandomZoom(0.05),
    RandomRotation(0.01),
    RandomContrast(0.2, #{ value_range: [0, 16] }),
    Rescaling(1.0 / 16),
]);

let input = Input([8, 8, 1]);
let x = PatchEncoder(WIDTH).apply(Patches(4).apply(augmentation.apply(input)));
for block in 0..2 {
    let seen = LayerNormalization().apply(x);
    x += MultiHeadAttention(4, WIDTH / 4).apply(seen, seen);
    x += Sequential([LayerNormalization(), Dense(2 * WIDTH, "gelu"), Dense(WIDTH)]).apply(x);
}
let model = Model(input, Sequential([LayerNormalization(), Flatten(), Dropout(0.2), Dense(10)]).apply(x));
model.compile(#{
    optimizer: AdamW(CosineDecay(0.004, options.epochs * 45)),
    loss: SparseCategoricalCrossentropy(#{ from_logits: true }),
    metrics: ["accuracy"],
});
let history = model.fit(images, table.digit, #{ epochs: options.epochs, validation_split: 0.2 });
print(`held-out accuracy: ${history.val_accuracy[-1]}`);
assert(history.val_accuracy[-1] > 0.95, "the model should read at least 95% of the digits");
