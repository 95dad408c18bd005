"""Tokenization, and text as model input."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from tiny import assert_same_weights, create_fitted_model, fit_quietly, save_and_reload

TEXTS = ["A good film.", "a bad, bad film", "Good!", "", "so BAD"]
LABELS = ["yes", "no", "yes", "no", "no"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\ufeffDon\u2019t  stop\r\nrock-n-roll...", "don't stop rock - n - roll . . ."),
        (unicodedata.normalize("NFD", "Café, Straße"), "café , straße"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
        ("我爱猫cats 3", "我 爱 猫 cats 3"),
        ("good\U0001f600\u2764\ufe0f", "good \U0001f600 \u2764\ufe0f"),
    ],
)
def test_words_of_any_script_are_tokenized(text, words):
    vocabulary = nn.Vocabulary.of_words([text])
    assert vocabulary.decode(vocabulary.encode(text)) == words


def test_tokens_are_sorted_by_frequency_and_others_are_unknown():
    assert nn.Vocabulary.of_words(TEXTS, min_count=2).tokens == ("<unk>", "bad", "a", "film", "good")
    words = nn.Vocabulary.of_words(TEXTS, size=3)
    assert [row.tolist() for row in words.encode(["A BAD day", " "])] == [[2, 1, 0], [0]]
    characters = nn.Vocabulary.of_characters("Aab\n猫")
    assert characters.decode(characters.encode("猫\nAz")) == "猫\nA<unk>"
    with pytest.raises(ValueError, match=r"integers in \[0, 6\)"):
        characters.decode([-1])


def create_classifier(words):
    return nn.Sequential(words, nn.Embedding(len(words), 4), nn.GRU(4), nn.Dense(2), seed=0)


@pytest.mark.parametrize("container", [list, tuple, np.array, pd.Series])
def test_model_accepts_text_and_saves_its_vocabulary(container, tmp_path):
    words = nn.Vocabulary.of_words(container(TEXTS))
    model = create_fitted_model(
        container(TEXTS), LABELS, create_classifier(words), optimizer=nn.Adam(0.1), epochs=30
    )
    assert_same_weights(
        model,
        create_fitted_model(
            words.encode(TEXTS), LABELS, create_classifier(words), optimizer=nn.Adam(0.1), epochs=30
        ),
    )
    loaded = save_and_reload(model, tmp_path)
    assert loaded.predict_classes(container(TEXTS)).tolist() == LABELS
    assert_array_equal(loaded.predict("a GOOD film ."), model.predict(TEXTS)[:1])


def test_missing_text_or_vocabulary_raises_a_descriptive_error():
    with pytest.raises(TypeError, match="row 1 has nan"):
        fit_quietly(create_classifier(nn.Vocabulary(["a"])), pd.Series(["a", np.nan]), [0, 1])
    with pytest.raises(TypeError, match="begin the model with a Vocabulary"):
        create_fitted_model(TEXTS, LABELS)


class Pair(nn.Model):
    def __init__(self, *vocabularies):
        self.vocabularies = list(vocabularies)

    def forward(self, left, right):
        return nn.ops.concatenate([left, right])


def test_each_input_can_have_a_separate_vocabulary():
    x = {"left": ["a b"], "right": ["a b"]}
    assert Pair(nn.Vocabulary(["a"], input="left"), nn.Vocabulary(["b"], input="right")).predict(
        x
    ).tolist() == [[1, 0, 0, 1]]
    with pytest.raises(ValueError, match="2 Vocabulary layers, expected one: pass input="):
        Pair(nn.Vocabulary(["a"]), nn.Vocabulary(["b"])).predict(x)


def test_language_model_trains_on_windows_and_streams_text():
    text = "the cat sat. " * 60
    characters = nn.Vocabulary.of_characters(text)
    data = nn.datasets.text_windows(characters.encode(text), length=10)
    assert [characters.decode(part) for part in data[1]] == ["t. the cat", ". the cat "]
    model = nn.Sequential(
        characters,
        nn.Embedding(len(characters), 8),
        nn.LSTM(24, return_sequences=True),
        nn.Dense(len(characters)),
        seed=0,
    )
    fit_quietly(model, data, None, optimizer=nn.Adam(0.03), epochs=40, validation=0.1)
    assert characters.decode(model.step("the cat s")[0][0, -1].argmax()) == "a"


def test_text_label_pairs_are_a_dataset_and_a_frame_is_rejected_as_text():
    texts = ["good film", "bad film", "so bad"]
    words = nn.Vocabulary.of_words(texts)
    first, second = (nn.Sequential(words, nn.Embedding(len(words), 2), nn.GRU(2), seed=0) for _ in "ab")
    first.fit(list(zip(texts, "abb", strict=True)), loss="cross_entropy", shuffle=False, verbose=False)
    second.fit(texts, list("abb"), loss="cross_entropy", shuffle=False, verbose=False)
    assert_same_weights(first, second)
    with pytest.raises(TypeError, match=r"frame\['text'\]"):
        nn.Vocabulary.of_words(pd.DataFrame({"text": texts}))


def test_integer_labels_are_rejected_if_class_names_are_other_numbers():
    model = nn.Sequential(nn.Dense(3))
    model.fit(np.eye(3), ["1", "2", "10"], loss="cross_entropy", verbose=False)
    with pytest.raises(ValueError, match="names or the indices"):
        model.evaluate(np.eye(3)[:2], [1, 2])
