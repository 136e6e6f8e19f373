import "../check" as check;

let recording = load(`${script_dir()}/string_lookup.safetensors`);
let x = [["green"], ["mauve"], ["red"], ["n/a"]];
let corpus = [["red"], ["green"], ["red"], ["blue"], ["teal"], ["green"], ["red"], ["n/a"]];
check::preprocessing(StringLookup(), corpus, x, ["[UNK]", "red", "green", "teal", "n/a", "blue"], recording, "0");
check::preprocessing(StringLookup(4, #{ mask_token: "n/a", oov_token: "?" }), corpus, x, ["n/a", "?", "red", "green"], recording, "1");
check::preprocessing(StringLookup(#{ output_mode: "one_hot" }), corpus, x, ["[UNK]", "red", "green", "teal", "n/a", "blue"], recording, "2");
check::preprocessing(StringLookup(8, #{ mask_token: "n/a", output_mode: "multi_hot", pad_to_max_tokens: true }), corpus, x, ["[UNK]", "red", "green", "teal", "blue"], recording, "3");
check::preprocessing(StringLookup(#{ vocabulary: ["red", "n/a", "mauve", "green"], num_oov_indices: 0 }), (), x, ["red", "n/a", "mauve", "green"], recording, "4");
check::preprocessing(StringLookup(#{ vocabulary: ["[UNK]", "red"] }), (), x, ["[UNK]", "red"], recording, "5");
