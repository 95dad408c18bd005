"""The `Tokenizer` layer, and the files from which it is built."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastnn.models import TextClassifier
from fastnn.models.transformers.checkpoint import Checkpoint
from fastnn.models.transformers.tokenizer_files import read_tokenizer
from processes import evaluate_script
from tiny_checkpoints import WORD_PIECES, update_json, write_byte_pair_files, write_json
from tiny_encoders import TEXTS, write_encoder


def create_tokenizer(directory, **settings):
    write_encoder(directory)
    write_json(directory / "tokenizer_config.json", settings)
    return read_tokenizer(Checkpoint(directory), token_types=True)


def format_tokens(tokens):
    return " ".join([*WORD_PIECES, "<new>"][index] for index in tokens)


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({}, "Good Café films 😀", "good cafe film ##s [UNK]"),
        ({"do_lower_case": False}, "Good café", "Good café"),
        ({"strip_accents": False}, "Good Café", "good café"),
        ({}, "a[SEP]b", "a [SEP] b"),
        ({"split_special_tokens": True}, "[SEP]", "[UNK] s ##e ##p [UNK]"),
        ({"additional_special_tokens": ["<new>"]}, "a<new>", "a <new>"),
        ({"added_tokens_decoder": {len(WORD_PIECES): {"content": "<new>"}}}, "a <NEW>", "a <new>"),
    ],
)
def test_settings_apply_to_word_pieces(settings, text, expected, tmp_path):
    assert format_tokens(create_tokenizer(tmp_path, **settings).encode(text)) == f"[CLS] {expected} [SEP]"


@pytest.mark.parametrize(
    ("class_name", "expected"), [("BertTokenizer", "Good"), ("TokenizersBackend", "good")]
)
def test_class_selects_normalizer_and_stored_padding_is_ignored(class_name, expected, tmp_path):
    definition = json.loads(create_tokenizer(tmp_path)._definition)
    definition["padding"] = {"strategy": {"Fixed": 16}, "direction": "Right", "pad_to_multiple_of": None}
    definition["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    definition["truncation"] = {"max_length": 3, "strategy": "LongestFirst", "stride": 0}
    write_json(tmp_path / "tokenizer.json", definition)
    (tmp_path / "vocab.txt").unlink()
    update_json(tmp_path / "tokenizer_config.json", tokenizer_class=class_name, do_lower_case=False)
    tokens = read_tokenizer(Checkpoint(tmp_path)).encode("Good film")
    assert format_tokens(tokens) == f"[CLS] {expected} film [SEP]"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["good", "Ġthe"]),
        ({"add_prefix_space": True, "add_bos_token": True}, ["<|endoftext|>", "Ġgood", "Ġthe"]),
    ],
)
def test_byte_pairs_are_merged_and_decode_any_text(settings, expected, tmp_path):
    tokens = write_byte_pair_files(tmp_path)
    write_json(tmp_path / "config.json", {"model_type": "gpt2"})
    write_json(tmp_path / "tokenizer_config.json", settings)
    tokenizer = read_tokenizer(Checkpoint(tmp_path))
    assert [tokens[index] for index in tokenizer.encode("good the")] == expected
    assert tokenizer.decode(tokenizer.encode(" É 😀\n<|endoftext|>"), skip_special_tokens=True) == " É 😀\n"
    assert len(tokenizer) == len(tokens)


@pytest.mark.parametrize(
    ("side", "pair", "first", "second"),
    [
        ("right", ("a", "b c d e f g"), "a", "b c d e"),
        ("right", ("a b c d e f", "u v w x"), "a b c", "u v"),
        ("right", ("a b c d", "u v w x"), "a b", "u v w"),
        ("left", ("a b c d e f", "u v w x"), "d e f", "w x"),
        ("right", ("a " * 50_000, "b " * 50_000), "a a", "b b b"),
    ],
    ids=range(5),
)
def test_longer_text_of_pair_is_truncated_first(side, pair, first, second, tmp_path):
    tokenizer = create_tokenizer(tmp_path, truncation_side=side)
    tokenizer.max_length = 8
    tokens, types = tokenizer.encode([pair])[0].T
    assert format_tokens(tokens[types == 0]) == f"[CLS] {first} [SEP]"
    assert format_tokens(tokens[types == 1]) == f"{second} [SEP]"


@pytest.mark.parametrize("convert", [tuple, np.array, pd.Series, pl.Series, pa.array])
def test_model_takes_any_column_of_texts_or_pairs(convert, tmp_path):
    write_encoder(tmp_path)
    model, pairs = TextClassifier.from_pretrained(tmp_path), list(zip(TEXTS, TEXTS[::-1], strict=True))
    assert_array_equal(model.predict(convert(TEXTS)), model.predict(TEXTS))
    if convert is not tuple:  # which holds several inputs
        assert_array_equal(model.predict(convert(list(map(list, pairs)))), model.predict(pairs))


@pytest.mark.parametrize(
    ("texts", "error", "message"),
    [
        (["a", None], TypeError, "row 1 has None"),
        ([("a", "b"), "c"], TypeError, "row 1 has 'c'"),
        ([("a", "b", "c")], TypeError, "only pairs of strings, but row 0"),
        (["a", "\ud800"], ValueError, "row 1 of texts is not valid Unicode"),
        (pd.DataFrame({"text": ["a"]}), TypeError, r"one column, such as frame\['text'\]"),
        ([("a", "b")], ValueError, "max_length must exceed the 3 special tokens"),
    ],
)
def test_invalid_texts_raise(texts, error, message, tmp_path):
    tokenizer = create_tokenizer(tmp_path)
    tokenizer.max_length = 3 if "max_length" in message else None
    with pytest.raises(error, match=message):
        tokenizer.encode(texts)


def test_forked_process_tokenizes_without_warnings_or_other_frameworks(tmp_path):
    write_encoder(tmp_path)
    script = """
import os, sys, fastnn as nn
model, texts = nn.models.TextEncoder.from_pretrained(sys.argv[1]), ["good film", "bad"] * 500
expected = model.predict(texts)
with open(sys.argv[1] + "/stderr", "w") as file:
    os.dup2(file.fileno(), 2)
if (pid := os.fork()) == 0:
    os._exit(int((model.predict(texts) != expected).any()))
print((os.waitpid(pid, 0)[1], sorted({"torch", "transformers"} & sys.modules.keys())))
"""
    assert evaluate_script(script, tmp_path, OPENBLAS_NUM_THREADS="1") == (0, [])
    assert (tmp_path / "stderr").read_text() == ""
