// A planned loss over many classes takes its logits a few rows at a time, and gives the same numbers.
const CLASSES = 40_000;

fn language_model(is_tied, is_frozen) {
    set_seed(1);
    let ids = Input([50], #{ dtype: "int32" });
    let embedding = Embedding(global::CLASSES, 4, #{ embeddings_initializer: "random_normal" });
    let hidden = Dense(4, "tanh").apply(embedding.apply(ids) * 20);
    let table = embedding.weights[0];
    let head = if is_tied { Lambda(|x| x @ table.transpose()) } else { Dense(global::CLASSES) };
    let model = Model(ids, head.apply(hidden));
    if is_frozen {
        embedding.trainable = false;
        head.trainable = false;
    }
    model.compile(SGD(0.5), SparseCategoricalCrossentropy(#{ from_logits: true, ignore_class: -100 }));
    model
}

let ids = random_int([6, 50], 0, CLASSES);
let labels = where(ids % 5 == 0, -100, ids.roll(1, 1));
let loss = SparseCategoricalCrossentropy(#{ from_logits: true, ignore_class: -100 });
for is_tied in [false, true] {
    for is_frozen in [false, true] {
        let model = language_model(is_tied, is_frozen);
        let weights = model.trainable_weights;
        let eager = value_and_grad(weights, || loss.apply(labels, model.apply(ids)));
        let expected = weights.map(|weight, index| weight - 0.5 * eager.grads[index]);
        let history = model.fit(ids, labels, #{ verbose: 0, shuffle: false });
        assert_close(eager.value, history.loss[0]);
        for (weight, index) in weights { assert_close(weight, expected[index]); }

        let all_logits = 64 * 50 * CLASSES * 4;
        let many = ids.tile([11, 1])[..64];
        assert(model.plan(many, many, #{ batch_size: 64 }).workspace < all_logits / 6);
    }
}
