// Fine-tunes DistilBERT to sort the texts of a CSV file into classes. The first run downloads 270 MB.
// data=FILE text=COLUMN label=COLUMN trains on your own.
let options = args(#{
    source: "distilbert/distilbert-base-uncased",
    data: `${script_dir()}/../data/tickets.csv`,
    text: "text",
    label: "label",
    output: "classifier",
    max_length: 128,
    epochs: 6,
    learning_rate: 5e-5,
    expect: 0.8,
});

let table = read_csv(options.data, #{ text: [options.text] }).drop_missing([options.text, options.label]);
let labels = table.encode(options.label);
let tokenizer = Tokenizer(options.source);
let inputs = tokenizer.encode(table.to_array(options.text), #{ max_length: options.max_length });

let model = from_pretrained(options.source, #{ task: "classification", num_labels: labels.classes.len() });
model.metadata = model.metadata + #{ labels: labels.classes.map(|name| name.to_string()) };
model.compile(#{
    optimizer: AdamW(options.learning_rate),
    loss: SparseCategoricalCrossentropy(#{ from_logits: true }),
    metrics: ["accuracy"],
});
// The last fifth of the file is held out, so its rows should be in no particular order.
let history = model.fit(inputs, labels.ids, #{ epochs: options.epochs, batch_size: 8, validation_split: 0.2 });
print(`held-out accuracy: ${history.val_accuracy[-1]}`);
assert(history.val_accuracy[-1] >= options.expect, "the model should have learned the classes");

// Both nnscript and transformers open this folder.
model.save_pretrained(options.output);
tokenizer.save_pretrained(options.output);

let text = "Has my order left the warehouse?";
let tuned = from_pretrained(options.output);
let logits = tuned.predict(Tokenizer(options.output).encode(text));
print(`${tuned.metadata.labels[logits.argmax().item()]}: ${text}`);
