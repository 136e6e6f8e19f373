// Times TextVectorization on the lines of a file. The peer has the same cases.
import "timing" as timing;
let options = args(#{ texts: "" });
let texts = read_lines(options.texts);

let words = TextVectorization(#{ max_tokens: 20000, output_sequence_length: 100 });
let counts = TextVectorization(#{ max_tokens: 2000, ngrams: 2, output_mode: "tf_idf" });
for entry in [["ids", words], ["tf-idf of words and pairs", counts]] {
    let layer = entry[1];
    let adapting = timing::best_call(|| layer.adapt(texts));
    print(#{ name: `${entry[0]}: adapt`, seconds: adapting, total: layer.vocabulary_size() }.to_json());
    let applying = timing::best_call(|| layer.apply(texts));
    print(#{ name: `${entry[0]}: apply`, seconds: applying, total: layer.apply(texts).mean().item() }.to_json());
}
