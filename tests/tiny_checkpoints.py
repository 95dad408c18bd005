"""Writes small checkpoints with random weights, in the format of the Transformers library."""

import json
import string

import ml_dtypes
import numpy as np
import safetensors.numpy

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
WORD_PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "the", "Good", "café", "cafe"),
    *string.ascii_lowercase + ".,!:",
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
# The 256 characters that represent bytes: the printable ones of Latin-1, and substitutes for the other 68.
BYTE_SYMBOLS = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 256 + 68))]
MERGES = ["t h", "th e", "Ġ the", "o o", "oo d", "g ood", "Ġ good", "Ġ Ġ"]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), "utf-8")


def update_json(path, **changes):
    write_json(path, (json.loads(path.read_text("utf-8")) if path.exists() else {}) | changes)


def create_random_tensors(shapes, seed=0):
    """Return a float32 tensor for each name and shape. One-dimensional weights are near 1, as in norms."""
    generator = np.random.default_rng(seed)
    return {
        name: generator.normal(len(shape) == 1 and name.endswith("weight"), 0.25, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_tensors(directory, tensors, *, dtype="float32", shard_count=1):
    """Write model.safetensors, or shards and their index. Return the rounded values as float64."""
    directory.mkdir(parents=True, exist_ok=True)
    stored = {
        name: np.array(tensor, DTYPES[dtype] if tensor.dtype.kind == "f" else None, order="C")
        for name, tensor in tensors.items()
    }
    filenames = {
        name: "model.safetensors" if shard_count == 1 else f"model-{index % shard_count}.safetensors"
        for index, name in enumerate(stored)
    }
    for filename in set(filenames.values()):
        shard = {name: tensor for name, tensor in stored.items() if filenames[name] == filename}
        safetensors.numpy.save_file(shard, directory / filename, {"format": "pt"})
    if shard_count > 1:
        write_json(directory / "model.safetensors.index.json", {"metadata": {}, "weight_map": filenames})
    return {name: tensor.astype(np.float64) for name, tensor in stored.items()}


def write_word_piece_files(directory):
    """Write the vocab.txt of a BERT tokenizer, and return its tokens."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "vocab.txt").write_text("".join(f"{token}\n" for token in WORD_PIECES), "utf-8")
    return WORD_PIECES


def write_byte_pair_files(directory, special_tokens=("<|endoftext|>",)):
    """Write the vocab.json and merges.txt of a GPT-2 or RoBERTa tokenizer, and return its tokens."""
    merged_tokens = [merge.replace(" ", "") for merge in MERGES]
    tokens = [*special_tokens, *BYTE_SYMBOLS, *merged_tokens]
    write_json(directory / "vocab.json", {token: index for index, token in enumerate(tokens)})
    (directory / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), "utf-8")
    return tokens


def create_byte_pair_definition(tokens, merges, byte_fallback=False, **components):
    """Return the contents of a tokenizer.json, since the library's builder API differs between releases."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": byte_fallback}
    return {"version": "1.0", "added_tokens": [], "model": model, **components}
