"""Search sentences by their meaning, with a pretrained MiniLM on our runtime.

    python examples/search.py "a pet is ill" [--among sentences.txt] [--device emulator] [--fp16]

The model comes from Hugging Face, or from a folder with its `onnx/model.onnx` and `tokenizer.json`.
It needs huggingface_hub and tokenizers 1.0 or later.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import fusion

SENTENCES = (
    "The train to Lyon leaves at noon.",
    "Our cat has not eaten for two days.",
    "Knead the dough until it is smooth.",
    "The graphics card runs hot.",
)
MOST_TOKENS, BATCH, SHOWN = 256, 32, 3


def file_of(model, name):
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def embed(session, tokenizer, sentences):
    """Unit vectors. Each batch has a length of its own, and none of them compiles anything."""
    tokens = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {
        it.name: np.array([getattr(each, fields[it.name]) for each in tokens]) for it in session.get_inputs()
    }
    sums = (session.run(None, feed)[0] * feed["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("query")
    parser.add_argument("--among", type=Path, help="a file with a sentence on each line")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--fp16", action="store_true")
    options = parser.parse_args(arguments)
    lines = options.among.read_text(encoding="utf-8-sig").splitlines() if options.among else SENTENCES
    sentences = [options.query, *filter(str.strip, lines)]

    tokenizer = Tokenizer.from_file(str(file_of(options.model, "tokenizer.json")))
    tokenizer.truncation, tokenizer.padding = Truncation(max_length=MOST_TOKENS), Padding()
    tokenizer = tokenizer.compile()
    # With our own kernels, the same fusions are made for every target.
    original = file_of(options.model, "onnx/model.onnx").read_bytes()
    result = fusion.optimize(original, target="gfx1102", kernels="hip", fp16=options.fp16)
    with fusion.InferenceSession(result.model, options.device) as session:
        batches = (sentences[start : start + BATCH] for start in range(0, len(sentences), BATCH))
        vectors = np.concatenate([embed(session, tokenizer, batch) for batch in batches])

    likenesses = vectors[1:] @ vectors[0]
    for index in np.argsort(-likenesses)[:SHOWN]:
        print(f"{likenesses[index]:5.2f}  {sentences[1 + index]}")
    kinds = Counter(each.kind for each in result.report.fusions if each.fused)
    fused = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    print(f"\n{session.stats.launches} launches on {session.stats.device}. Fused: {fused}.")


if __name__ == "__main__":
    main()
