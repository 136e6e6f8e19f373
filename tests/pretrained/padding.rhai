// Batches run at about their own longest row, with the results of the whole length.
fn rows(lengths, width) {
    let mask = arange(width).expand_dims(0) < tensor(lengths).expand_dims(1);
    #{ input_ids: random_int([lengths.len(), width], 1, 23) * mask.astype("int32"), attention_mask: mask }
}

fn compiled(task, is_trimmed) {
    set_seed(1);
    let model = from_pretrained(".", #{ task: task });
    if !is_trimmed {
        // A model around it does not know which input marks the padding.
        let inputs = ["input_ids", "attention_mask"].map(|name| Input([()], #{ name: name, dtype: "int32" }));
        model = Model(inputs, model.apply(inputs));
    }
    model.compile(SGD(0.1), SparseCategoricalCrossentropy(#{ from_logits: true, ignore_class: -100 }));
    model
}

let lengths = [];
for row in 0..61 {
    lengths.push(1 + row * row * 37 % 140);
}
let x = rows(lengths, 300);
let next = where(x.attention_mask, x.input_ids, -100).slice(1, 1).pad([[0, 0], [0, 1]], -100);
for task in ["classification", "causal_lm"] {
    let y = if task == "causal_lm" { next } else { x.input_ids[[.., 0]] % 3 };
    let outcomes = [true, false].map(|is_trimmed| {
        let model = compiled(task, is_trimmed);
        let options = #{ batch_size: 2, epochs: 2, validation_split: 0.2, verbose: 0 };
        let workspace = model.plan(x, y, options).workspace;
        let history = model.fit(x, y, options);
        #{ workspace: workspace, losses: tensor(history.loss + history.val_loss), outputs: model.predict(x) }
    });
    assert_close(outcomes[0].losses, outcomes[1].losses, #{ atol: 1e-4 });
    assert_close(outcomes[0].outputs, outcomes[1].outputs, #{ atol: 1e-4 });
    assert(outcomes[0].workspace < 0.7 * outcomes[1].workspace);
}

// Batches that come with their own lengths are padded up to a few, but not past the model's limit.
let batches = [3, 9, 17, 70, 299].map(|length| rows([length, 2], length));
let outcomes = [true, false].map(|is_trimmed| {
    let model = compiled("causal_lm", is_trimmed);
    let losses = model.fit(generator(|step| [batches[step], batches[step].input_ids], #{ steps: 5 }), #{ verbose: 0 }).loss;
    for batch in batches {
        losses.push(model.train_on_batch(batch, batch.input_ids).loss);
    }
    tensor(losses)
});
assert_close(outcomes[0], outcomes[1], #{ atol: 1e-4 });

// A saved model still knows its mask.
let model = compiled("classification", true);
model.save("model.safetensors");
let y = zeros([61], #{ dtype: "int32" });
assert(load_model("model.safetensors").plan(x, y).workspace == model.plan(x, y).workspace);
