"""Train word2vec's skip-gram model with negative sampling (Mikolov and others 2013) on a text file.

A step updates only the rows of its words, so its cost does not depend on the size of the vocabulary.
"""

import argparse
from pathlib import Path

import numpy as np

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a text file in UTF-8")
parser.add_argument("--words", type=int, default=200_000, help="maximum size of the vocabulary")
parser.add_argument("--size", type=int, default=128, help="size of a word's vector")
parser.add_argument("--epochs", type=int, default=30, help="each draws one context word for each word")
parser.add_argument("--queries", nargs="+", default=["good", "two", "he"], help="words to find neighbors of")
options = parser.parse_args()
WINDOW, NEGATIVE_COUNT, SUBSAMPLING_FREQUENCY = 5, 5, 1e-3


class SkipGram(nn.Model):
    def __init__(self, vocabulary_size, size):
        super().__init__(seed=0)
        self.words = nn.Embedding(vocabulary_size, size, initializer="tiny", sparse=True)
        self.contexts = nn.Embedding(vocabulary_size, size, initializer="tiny", sparse=True)

    def forward(self, x):
        """Score the word in column 0 against each of the other columns."""
        return nn.ops.sum(self.words(x[:, :1]) * self.contexts(x[:, 1:]), axis=-1)


text = options.data.read_text("utf-8", errors="replace")
vocabulary = nn.Vocabulary.of_words(text, size=options.words, min_count=5)
tokens = vocabulary.encode(text)
tokens = tokens[tokens > 0]  # without unknown words
frequencies = np.bincount(tokens) / len(tokens)
rng = np.random.default_rng(0)
noise_counts = rng.multinomial(10**7, frequencies**0.75 / (frequencies**0.75).sum())
noise_words = np.repeat(np.arange(len(frequencies), dtype=np.int32), noise_counts)


def draw_samples():
    """Return rows of a word, a nearby word and random words. Frequent words are often skipped."""
    words = tokens[rng.random(len(tokens)) ** 2 * frequencies[tokens] < SUBSAMPLING_FREQUENCY]
    offsets = rng.integers(1, rng.integers(1, WINDOW + 1, len(words)) + 1) * rng.choice([-1, 1], len(words))
    contexts = words.take(np.arange(len(words)) + offsets, mode="wrap")
    return np.column_stack([words, contexts, rng.choice(noise_words, (len(words), NEGATIVE_COUNT))])


model, optimizer = SkipGram(len(vocabulary), options.size), nn.Adam()
for epoch in range(options.epochs):
    x = draw_samples()
    y = np.tile(np.arange(1 + NEGATIVE_COUNT) == 0, (len(x), 1))
    optimizer.learning_rate = 4e-3 * (1 - epoch / options.epochs)
    model.fit(x, y, loss="binary_cross_entropy", optimizer=optimizer, batch_size=1024)
model.save("word2vec.safetensors")

vectors = model.words.weight.numpy()
vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
for query in options.queries:
    neighbors = np.argsort(-vectors @ vectors[vocabulary.encode(query)[0]])[1:9]
    print(f"{query}: {vocabulary.decode(neighbors)}")
