import "../check" as check;

let recording = load(`${script_dir()}/category_encoding.safetensors`);
let x = [[0, 3, 3], [2, 1, 0]];
let corpus = ();
check::preprocessing(CategoryEncoding(5, "one_hot"), (), x, (), recording, "0");
check::preprocessing(CategoryEncoding(5, "multi_hot"), (), x, (), recording, "1");
check::preprocessing(CategoryEncoding(5, "count"), (), x, (), recording, "2");
