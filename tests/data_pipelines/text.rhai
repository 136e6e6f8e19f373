// Models that take strings.

let good = ["fine", "great", "superb"];
let bad = ["dull", "awful", "poor"];
let texts = [];
let labels = [];
for i in 0..120 {
    let text = `A ${(if i % 2 == 0 { bad } else { good })[i % 3]} film`;
    for extra in 0..i % 5 { text += ", really"; }
    texts.push(text);
    labels.push(i % 2);
}
let fresh = ["GREAT!", "an awful, awful film that is really far too long", ""];

fn classifier(first) {
    let model = Sequential(first + [Embedding(20, 8, #{ mask_zero: true }), GlobalAveragePooling1D(),
        Dense(1, "sigmoid")]);
    model.compile(Adam(0.05), "binary_crossentropy", #{ metrics: ["accuracy"] });
    model
}

// With no length, each batch is padded to its own longest text.
for length in [(), 6] {
    let vectorize = TextVectorization(20, #{ output_sequence_length: length });
    let model = classifier([Input([], #{ dtype: "string" }), vectorize]);
    vectorize.adapt(texts);
    let history = model.fit(texts, labels, #{ epochs: 8, batch_size: 7, validation_split: 0.2, verbose: 0 });
    assert(history.val_accuracy[-1] == 1.0);
    let scores = model.predict(fresh);
    assert(scores[0].item() > 0.9 && scores[1].item() < 0.2, `${scores}`);
    assert_close(model.apply(fresh), scores);
    assert_close(model.predict(fresh.map(|text| [text]), #{ batch_size: 1 }), scores);

    model.save("text.safetensors");
    let loaded = load_model("text.safetensors");
    assert_close(loaded.predict(fresh), scores, #{ rtol: 0, atol: 0 });
    assert(loaded.layers[0].get_vocabulary() == vectorize.get_vocabulary());
    assert(clone_model(model).predict(fresh).shape == [3, 1]);
    assert(loaded.train_on_batch(texts, labels).accuracy == 1.0);
    assert_no_leak(4, |round| { model.fit(texts, labels, #{ verbose: 0 }); });
}

// With a fixed length, the plan is exact.
let vectorize = TextVectorization(20, #{ output_sequence_length: 6 });
vectorize.adapt(dataset(texts, labels));
let model = classifier([Input([1], #{ dtype: "string" }), vectorize]);
let y = tensor(labels);
let plan = model.plan(texts, y);
reset_peak();
let before = memory().bytes;
model.fit(texts, y, #{ verbose: 0 });
assert(memory().peak_bytes - before == plan.total, `${plan} against ${memory().peak_bytes - before}`);

// Vectorizing in a map, with a cleaning step before it, and then a model around both.
let ids = dataset(texts, labels, #{ shuffle: true })
    .map(|text, y| [regex_replace(text, "film", "movie"), y])
    .map(|text, y| [vectorize.apply(text), y])
    .map(|ids, y| [ids[[.., ..4]], y]);
let inner = classifier([]);
assert(inner.fit(ids, #{ epochs: 8, verbose: 0 }).accuracy[-1] == 1.0);
assert(inner.evaluate(ids.cache()).accuracy == 1.0);
let outer = Sequential([Sequential([vectorize]), Layer(|shape| |ids| inner.apply(ids[[.., ..4]]))]);
assert_close(outer.predict(texts), inner.predict(vectorize.apply(texts)[[.., ..4]]));

// The length that the vectorizer finds is a size like any other, also once it is saved.
let open = TextVectorization(#{ vocabulary: ["film"] });
let text = Input([], #{ dtype: "string" });
let tokens = open.apply(text);
let positions = Model(text, (tokens * 0 + arange(tokens.shape[1])).sum(1) + tokens.shape[1]);
positions.save("positions.safetensors");
assert_close(load_model("positions.safetensors").predict(["a b c", "d"]), [6, 6]);

// Functions of the script's own, and a vocabulary that is set later.
let own = TextVectorization(#{ standardize: |text| regex_replace(text.to_lower(), "<br */>", " "),
    split: |text| text.split(" ") });
own.adapt(["ÉTÉ<br/>x x"]);
assert(own.get_vocabulary() == ["", "[UNK]", "x", "été"] && own.vocabulary_size() == 4);
own.set_vocabulary(["y"]);
assert_close(own.apply("x Y"), [1, 2]);
assert(own.get_vocabulary(false) == ["y"]);
assert(StringLookup(#{ vocabulary: ["a", "b"], invert: true }).apply([[2, 0], [1, 9]]) == [["b", "[UNK]"],
    ["a", "[UNK]"]]);

// A table with every kind of column, by name. Codes that look like numbers are still text.
let table = Table(#{ code: ["07", "x1", "07", ()], city: ["a", "b", "b", "a"], age: [20, 30, 40, 50],
    id: [901, 902, 901, 905] });
let inputs = #{
    code: Input([1], #{ name: "code", dtype: "string" }),
    city: Input([1], #{ name: "city", dtype: "string" }),
    age: Input([1], #{ name: "age" }),
    id: Input([1], #{ name: "id", dtype: "int32" }),
};
let encoders = #{
    code: StringLookup(#{ output_mode: "one_hot" }),
    city: StringLookup(#{ output_mode: "one_hot" }),
    age: Discretization(#{ bin_boundaries: [35], output_mode: "one_hot" }),
    id: IntegerLookup(#{ output_mode: "one_hot" }),
};
for name in ["code", "city", "id"] { encoders[name].adapt(table[name]); }
let columns = keys(inputs).map(|name| encoders[name].apply(inputs[name]));
let encoded = Model(inputs.values(), Concatenate().apply(columns));
let expected = encoded.predict(table);
assert(expected.shape == [4, 13] && (expected.sum(1) == 4).all().item());
assert_close(encoded.predict(dataset(table, #{ batch_size: 3 })), expected);
assert_close(encoded.predict(#{ code: ["07"], city: ["a"], age: [20], id: [901] }), expected[..1]);
assert_close(encoded.predict([tensor([20]), ["a"], ["07"], tensor([901])]), expected[..1]);

// A model that has predicted follows a layer that is adapted again.
let lookup = Sequential([Input([1]), IntegerLookup(#{ vocabulary: [5] })]);
assert_close(lookup.predict([[5], [6]]), [[1], [0]]);
lookup.layers[0].adapt([6]);
assert_close(lookup.predict([[5], [6]]), [[0], [1]]);

assert_close(pad_sequences([[1, 2, 3], [], [4]]), [[1, 2, 3], [0, 0, 0], [0, 0, 4]]);
assert_close(pad_sequences([[1, 2, 3], [4]], 2), [[2, 3], [0, 4]]);
assert_close(pad_sequences([[1, 2, 3], [4]], #{ maxlen: 2, padding: "post", truncating: "post", value: -1 }),
    [[1, 2], [4, -1]]);
assert_close(pad_sequences([ones([1, 2]), ones([2, 2]) / 2], (), "float32")[0], [[0, 0], [1, 1]]);

assert(regex_replace("a, b! $5", "([,!])", ` \1 $1`) == "a , $1 b ! $1 $5");
assert(regex_replace(["x1", ()], `\d`, "") == ["x", ()]);
assert(regex_full_match(["ab", "abc"], "a|ab") == [true, false]);
assert(regex_find_all("naïve 42 x", `\p{L}+`) == ["naïve", "x"]);
assert(regex_split("a.b", regex_escape(".")) == ["a", "b"]);
