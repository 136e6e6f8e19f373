// Teaches SmolLM2-135M a few answers with LoRA, and then asks for one. The first run downloads 270 MB.
//
//   nnscript --memory-limit 400MB examples/pretrained/lora.rhai
let options = args(#{
    source: "HuggingFaceTB/SmolLM2-135M-Instruct",
    adapters: "adapters.safetensors",
    epochs: 25,
    learning_rate: 2e-3,
});
const IGNORED = -100;

let lessons = [
    ["What is nnscript?", "A tensor engine that is driven by scripts."],
    ["When does nnscript free a tensor?", "When its last handle is dropped."],
    ["What language are its scripts in?", "They are in Rhai."],
    ["How do I know if a model will fit?", "Call plan before you call fit."],
];
fn prompt(question) { "<|im_start|>user\n" + question + "<|im_end|>\n<|im_start|>assistant\n" }

// Each token's target is the next one. Padding has none.
let tokenizer = Tokenizer(options.source);
let rows = tokenizer.encode(lessons.map(|lesson| `${prompt(lesson[0])}${lesson[1]}<|im_end|>`));
let inputs = #{ input_ids: rows.input_ids.slice(1, 0, -1), attention_mask: rows.attention_mask.slice(1, 0, -1) };
let targets = where(rows.attention_mask > 0, rows.input_ids, IGNORED).slice(1, 1);

let model = from_pretrained(options.source, #{ dtype: "bfloat16" });
model.enable_lora(8, #{ alpha: 16 });
let loss = SparseCategoricalCrossentropy(#{ from_logits: true, ignore_class: IGNORED });
model.compile(AdamW(options.learning_rate), loss);
print(`training will take ${model.plan(inputs, targets).total / 1000000} MB`);
model.fit(inputs, targets, #{ epochs: options.epochs });
model.save_lora_weights(options.adapters);

let question = tokenizer.encode(prompt(lessons[1][0])).input_ids;
let reply = model.generate(question, #{ max_new_tokens: 40 })[0].slice(0, question.shape[1]);
let answer = tokenizer.decode(reply);
print(`${lessons[1][0]} ${answer}`);
assert(answer == lessons[1][1], "the model should have learned the answer");
