"""Pretrained models against transformers.

With a command, it checks published checkpoints, and that transformers opens what `save_pretrained` wrote.
With `--record`, it writes the tiny random checkpoints of tests/pretrained, and what transformers makes of them.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from common import Check, assert_close, nnscript, run_all

CASES = Path(__file__).parent.parent / "pretrained" / "cases"
Inputs = dict[str, torch.Tensor]

SMALL = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12, "num_hidden_layers": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TEXT = {"vocab_size": 23, "max_position_embeddings": 16}
BERT = SMALL | NO_DROPOUT | TEXT
DISTILBERT = TEXT | {"dim": 8, "n_heads": 2, "hidden_dim": 12, "n_layers": 2}
DISTILBERT_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
GPT2 = {"vocab_size": 23, "n_positions": 16, "n_embd": 8, "n_head": 2, "n_layer": 2, "pad_token_id": 0}
GPT2_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "classifier_dropout": 0.0}
LLAMA = SMALL | TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6, "pad_token_id": 0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 20.0,
    "factor": 4.0,
    "low_freq_factor": 0.3,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 8,
}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1]}

TINY: dict[str, dict[str, Any]] = {
    "BertModel": BERT,
    "BertForSequenceClassification": BERT,
    "BertForTokenClassification": BERT | {"hidden_act": "relu"},
    "DistilBertForSequenceClassification": DISTILBERT | DISTILBERT_DROPOUT,
    "DistilBertForTokenClassification": DISTILBERT | DISTILBERT_DROPOUT,
    "RobertaForSequenceClassification": BERT | {"type_vocab_size": 1},
    "RobertaForTokenClassification": BERT | {"type_vocab_size": 1},
    "GPT2LMHeadModel": GPT2 | GPT2_DROPOUT,
    "GPT2ForSequenceClassification": GPT2 | GPT2_DROPOUT,
    "GPT2ForTokenClassification": GPT2 | GPT2_DROPOUT,
    "LlamaForCausalLM": LLAMA | {"rope_parameters": LLAMA3},
    "LlamaForSequenceClassification": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "LlamaForTokenClassification": LLAMA | {"classifier_dropout": 0.0},
    "ViTForImageClassification": SMALL | {"image_size": [24, 18], "patch_size": 6},
    "ResNetModel": RESNET | {"layer_type": "basic", "downsample_in_first_stage": True},
    "ResNetForImageClassification": RESNET,
}

PUBLISHED = {
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "google-bert/bert-base-uncased": "BertModel",
    "dslim/bert-base-NER": "BertForTokenClassification",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "DistilBertForSequenceClassification",
    "FacebookAI/roberta-base": "RobertaModel",
    "distilbert/distilgpt2": "GPT2LMHeadModel",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "microsoft/resnet-50": "ResNetForImageClassification",
}

TEXTS = [
    "Hello, World! It's 2,048.5 degrees; isn't it?",
    "  Naïve CAFÉ\tnai\u0308ve — 東京に行く, привет 🙂\r\n\n",
    "[MASK] <mask> <|im_end|> <|endoftext|> a\u0000b\u200bc",
    "x" * 150 + " unaffable tokenization " * 9,
    "a",
]


def batch(config: hf.PretrainedConfig, length: int, image: tuple[int, int]) -> Inputs:
    """Random images, or three rows of tokens of which two are padded."""
    if config.model_type in ("vit", "resnet"):
        return {"pixel_values": torch.randn(3, 3, *image)}
    mask = (torch.arange(length) < torch.tensor([[length], [length // 2], [2]])).long()
    ids = torch.randint(3, config.vocab_size, mask.shape).where(mask == 1, config.pad_token_id or 0)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if config.model_type == "bert":
        inputs["token_type_ids"] = torch.randint(0, 2, mask.shape)
    return inputs


def in_our_layout(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor
    return tensor.detach().to(tensor.dtype if tensor.is_floating_point() else torch.int32).contiguous()


def record(name: str, settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    kind = getattr(hf, name)
    model = kind(kind.config_class(**settings, num_labels=3))
    for key, weight in model.state_dict().items():
        if weight.is_floating_point():
            weight.copy_(torch.rand_like(weight) + 0.5 if key.endswith("_var") else torch.randn_like(weight) / 3)
    folder = CASES / name
    model.save_pretrained(folder, max_shard_size="4KB" if name == "LlamaForCausalLM" else "1GB")
    (folder / "generation_config.json").unlink(missing_ok=True)

    inputs = batch(model.config, 9, (24, 18))
    output = model.eval()(**inputs)[0]
    # Padding counts for nothing in the loss, since PyTorch never trains the padding token's vector.
    counts = inputs["attention_mask"] if output.ndim == 3 else torch.ones(3)
    target = torch.randn_like(output)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        errors = (model.train()(**inputs)[0] - target).square().reshape(*counts.shape, -1)
        (errors.mean(-1) * counts).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    tensors = inputs | {"output": output, "target": target, "counts": counts}
    save_file({key: in_our_layout(value) for key, value in tensors.items()}, folder / "batch.safetensors")
    with tempfile.TemporaryDirectory() as trained:
        model.save_pretrained(trained)
        shutil.copy(Path(trained) / "model.safetensors", folder / "trained.safetensors")


def compare(name: str, source: Path | str, inputs_for: Callable[[Any], Inputs], folder: Path) -> None:
    """The checkpoint gives one output here, in ONNX Runtime, and in transformers before and after our saving."""
    torch.manual_seed(0)
    theirs = getattr(hf, name).from_pretrained(source, dtype=torch.float32)
    inputs = inputs_for(theirs.config)
    ours = {key: in_our_layout(value) for key, value in inputs.items()}
    save_file(ours, folder / "inputs.safetensors")
    script = """let model = from_pretrained(args(#{ source: "" }).source);
        save("output.safetensors", #{ output: model.predict(load("inputs.safetensors")) });
        model.save_pretrained("saved"); model.export_onnx("model.onnx");"""
    nnscript(folder, script, f"source={source}")

    saved = hf.AutoConfig.from_pretrained(folder / "saved")
    assert saved.architectures == [name]
    reopened = getattr(hf, name).from_pretrained(folder / "saved")
    with torch.inference_mode():
        single, again = (in_our_layout(model(**inputs)[0]).numpy() for model in (theirs, reopened))
        doubles = {key: value.double() if value.is_floating_point() else value for key, value in inputs.items()}
        expected = in_our_layout(theirs.double()(**doubles)[0]).numpy()
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    [exported] = session.run(None, {key: value.numpy() for key, value in ours.items()})
    predicted = load_file(folder / "output.safetensors")["output"].numpy()
    # In a deep model, PyTorch's own float32 is further than 1e-4 from the float64 result.
    assert_close([predicted, again, exported], [expected] * 3, max(1e-4, 2 * abs(single - expected).max()))


def published(repository: str, name: str, folder: Path) -> None:
    if "Image" not in name:
        compare_tokenizers(repository, folder)
    compare(name, repository, partial(batch, length=70, image=(224, 224)), folder)


def compare_tokenizers(source: str, folder: Path) -> None:
    """Ours gives transformers' ids and text, and so does what it saves."""
    (folder / "texts.json").write_text(json.dumps(TEXTS))
    script = """let tokenizer = Tokenizer(args(#{ source: "" }).source);
        let texts = load("texts.json");
        for options in [#{}, #{ text_pair: texts, max_length: 24 }] {
            let batch = tokenizer.encode(texts, options);
            let rows = #{ text: tokenizer.decode(batch) };
            for name in batch.keys() { rows[name] = batch[name].to_array(); }
            save(`rows${options.len()}.json`, rows);
        }
        tokenizer.save_pretrained("tokenizer");"""
    nnscript(folder, script, f"source={source}")
    hf.AutoConfig.from_pretrained(source).save_pretrained(folder / "tokenizer")
    pairs: dict[str, Any] = {"text_pair": TEXTS, "max_length": 24, "truncation": True}
    for theirs in map(hf.AutoTokenizer.from_pretrained, (source, folder / "tokenizer")):
        theirs.pad_token = theirs.pad_token or theirs.eos_token
        for file, options in (("rows0.json", {}), ("rows2.json", pairs)):
            ours = json.loads((folder / file).read_text())
            expected = dict(theirs(TEXTS, padding=True, **options))
            expected["text"] = theirs.backend_tokenizer.decode_batch(expected["input_ids"])
            for key, rows in ours.items():
                assert rows == expected[key], f"{key} is {rows}, not {expected[key]}"


def compare_generating(source: str, folder: Path) -> None:
    prompts = ["The capital of France is", "One, two,", "def add(a, b):\n    return a + b\n\ndef"]
    script = f"""let source = "{source}";
        let prompts = Tokenizer(source).encode({json.dumps(prompts)});
        let lengths = #{{ max_new_tokens: 24, min_new_tokens: 24 }};
        print(from_pretrained(source).generate(prompts, lengths).to_array());"""
    [rows] = nnscript(folder, script)
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for prompt, row in zip(prompts, rows, strict=True):
        inputs = hf.AutoTokenizer.from_pretrained(source)(prompt, return_tensors="pt")
        [expected] = model.generate(**inputs, max_new_tokens=24, min_new_tokens=24, do_sample=False).tolist()
        assert row[: len(expected)] == expected, f"{row}, not {expected}"


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if sys.argv[1:] == ["--record"]:
        for case in TINY.items():
            record(*case)
    else:
        small = partial(batch, length=12, image=(24, 18))
        checks: dict[str, Check] = {name: partial(compare, name, CASES.resolve() / name, small) for name in TINY}
        checks |= {source.split("/")[1]: partial(published, source, name) for source, name in PUBLISHED.items()}
        for source in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
            checks[f"generate-{source.split('/')[1]}"] = partial(compare_generating, source)
        run_all("transformers", checks)
