// A character-level transformer learns a verse by heart, and recites it from its first words.
let options = args(#{ epochs: 40 });
const CONTEXT = 16;
const WIDTH = 32;

// From Lewis Carroll's "Jabberwocky" (1871).
let text = "'twas brillig, and the slithy toves did gyre and gimble in the wabe; " +
    "all mimsy were the borogoves, and the mome raths outgrabe.";
let letters = Table(#{ letter: text.to_chars().map(|c| c.to_string()) }).encode("letter");
let windows = letters.ids[arange(text.len() - CONTEXT).expand_dims(1) + arange(CONTEXT + 1)];

let tokens = Input([CONTEXT], #{ dtype: "int32" });
let positions = Variable(random_normal([CONTEXT, WIDTH], #{ stddev: 0.05 }));
let x = Embedding(letters.classes.len(), WIDTH).apply(tokens) + positions;
for block in 0..2 {
    let seen = LayerNormalization().apply(x);
    x += MultiHeadAttention(4, WIDTH / 4).apply(seen, seen, #{ use_causal_mask: true });
    x += Sequential([LayerNormalization(), Dense(2 * WIDTH, "gelu"), Dense(WIDTH)]).apply(x);
}
let model = Model(tokens, Dense(letters.classes.len()).apply(LayerNormalization().apply(x)));
model.compile(#{
    optimizer: AdamW(CosineDecay(0.008, options.epochs * (windows.len() / 16 + 1))),
    loss: SparseCategoricalCrossentropy(#{ from_logits: true }),
    metrics: ["accuracy"],
});
model.fit(windows[[.., ..-1]], windows[[.., 1..]], #{ epochs: options.epochs, batch_size: 16 });

let ids = letters.ids[..CONTEXT];
while ids.len() < text.len() {
    let logits = model.apply(ids[-CONTEXT..].expand_dims(0));
    ids = concatenate([ids, logits[[.., -1]].argmax(-1)]);
}
let recited = ids.to_array().reduce(|so_far, id| so_far + letters.classes[id], "");
print(recited);
assert(recited == text, "the model should know the verse by heart");
