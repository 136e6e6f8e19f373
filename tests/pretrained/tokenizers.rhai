// The expected ids are what transformers' BertTokenizer gives for vocab.txt.
let tokenizer = Tokenizer(".");
let batch = tokenizer.encode(["My passwords, [MASK] CAFÉ!", "中中 xyz", ""]);
assert(batch.input_ids.to_array() == [
    [2, 6, 9, 10, 11, 18, 4, 7, 19, 3],
    [2, 22, 22, 1, 3, 0, 0, 0, 0, 0],
    [2, 3, 0, 0, 0, 0, 0, 0, 0, 0],
]);
assert_close(batch.attention_mask, (batch.input_ids > 0).astype("int32"));
assert(tokenizer.decode(batch) == ["my passwords, cafe!", "中 中", ""]);
assert(tokenizer.decode([2, 5, 16], #{ skip_special_tokens: false }) == "[CLS] the film");
assert(tokenizer.decode(batch.input_ids[0]) == "my passwords, cafe!");
assert(tokenizer.decode([]) == "");
assert(tokenizer.tokenize("passwords") == ["pass", "##word", "##s"]);
assert([tokenizer.vocab_size, tokenizer.pad_token_id, tokenizer.eos_token_id] == [23, 0, ()]);
assert([tokenizer.token_to_id("film"), tokenizer.token_to_id("movie")] == [16, ()]);

// Cutting keeps the special tokens, and takes from the longer of a pair.
let pair = tokenizer.encode("the film is a good film", #{ text_pair: "bad film", max_length: 8 });
assert(pair.input_ids.to_array() == [[2, 5, 16, 12, 3, 15, 16, 3]]);
assert(pair.token_type_ids.to_array() == [[0, 0, 0, 0, 0, 1, 1, 1]]);
let padded = tokenizer.encode(["good"], #{ max_length: 4, padding: "max_length", add_special_tokens: false });
assert(padded.input_ids.to_array() == [[14, 0, 0, 0]]);

// A model takes the map as it is, and a saved tokenizer is the same.
let model = from_pretrained(".");
assert(model.predict(batch).shape == [3, 10, 8]);
tokenizer.save_pretrained("saved");
assert_close(Tokenizer("saved").encode("My passwords, [MASK] CAFÉ!").input_ids[0], batch.input_ids[0]);
