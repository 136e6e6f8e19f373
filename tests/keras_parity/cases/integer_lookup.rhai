import "../check" as check;

let recording = load(`${script_dir()}/integer_lookup.safetensors`);
let x = [[12, 0, 36, 36], [-5, 1138, 20000001, 20000002], [7, 8, 9, 12]];
let corpus = [[12, 36, 36, 0], [1138, 42, 36, 12], [20000001, -5, 0, 0]];
check::preprocessing(IntegerLookup(), corpus, x, [-1, 36, 0, 12, 20000001, 1138, 42, -5], recording, "0");
check::preprocessing(IntegerLookup(6, 3, 0), corpus, x, [0, -1, -1, -1, 36, 12], recording, "1");
check::preprocessing(IntegerLookup(#{ mask_token: 0, output_mode: "count" }), corpus, x, [-1, 36, 12, 20000001, 1138, 42, -5], recording, "2");
check::preprocessing(IntegerLookup(#{ output_mode: "tf_idf" }), corpus, x, [-1, 36, 0, 12, 20000001, 1138, 42, -5], recording, "3");
check::preprocessing(IntegerLookup(4, #{ output_mode: "one_hot" }), corpus, x, [-1, 36, 0, 12], recording, "4");
check::preprocessing(IntegerLookup(#{ vocabulary: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110, 111], invert: true }), (), x, [-1, 100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110, 111], recording, "5");
