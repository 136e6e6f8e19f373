// Learns the sentiment of raw text. The vocabulary is part of the model, so score.rhai needs only the saved file.
// data=FOLDER trains on your own reviews, with a subfolder of .txt files for each of two classes.
import "reviews" as reviews;
let options = args(#{ model: "sentiment.safetensors", data: "", epochs: 6, length: 16, expect: 0.95 });

let all = if options.data == "" { reviews::made_up(2000) } else { text_dataset_from_directory(options.data) };
all = all.map(|texts, labels| [regex_replace(texts, "<br */>", " "), labels]);
let held_out = all.take(all.len() / 5);
let training = all.skip(all.len() / 5);

let words = TextVectorization(#{ max_tokens: 20000, output_sequence_length: options.length });
words.adapt(training);
let model = Sequential([
    Input([], #{ dtype: "string" }),
    words,
    Embedding(words.vocabulary_size(), 32),
    Conv1D(32, 4, #{ padding: "same", activation: "relu" }),
    GlobalMaxPooling1D(),
    Dense(1, "sigmoid"),
]);
model.compile(#{ optimizer: Adam(0.005), loss: "binary_crossentropy", metrics: ["accuracy"] });
let history = model.fit(training, #{ epochs: options.epochs, validation_data: held_out });

print(`held-out accuracy: ${history.val_accuracy[-1]}`);
assert(history.val_accuracy[-1] >= options.expect, "the model should have learned the sentiment");
model.save(options.model);
