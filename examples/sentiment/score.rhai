// Scores new reviews with the model that train.rhai saved: those in a file, one to a line, or else three of its own.
let options = args(#{ model: "sentiment.safetensors", reviews: "" });
let texts = if options.reviews == "" {
    ["The music was superb!", "Honestly, the film was not gripping.", "this story is never dull"]
} else {
    read_lines(options.reviews)
};

let scores = load_model(options.model).predict(texts).flatten().to_array();
for (text, index) in texts {
    print(`${if scores[index] > 0.5 { "liked" } else { "disliked" }}: ${text}`);
}
