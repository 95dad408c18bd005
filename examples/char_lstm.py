"""Train a two-layer LSTM language model, evaluate it on the last 10% of the text, and generate text.

The result in docs/gallery.md is for data/tinyshakespeare of https://github.com/karpathy/char-rnn.
"""

import argparse
from pathlib import Path

import numpy as np

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a text file in UTF-8")
parser.add_argument("--words", action="store_true", help="predict words instead of characters")
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--validation", type=float, help="fraction of the training text to hold out for tuning")
parser.add_argument("--units", type=int, default=256)
parser.add_argument("--precision", default="float32", help="or bfloat16, which is faster on some CPUs")
parser.add_argument(
    "--temperature", type=float, default=0.7, help="sampling temperature; lower is less random"
)
options = parser.parse_args()

text = options.data.read_text("utf-8")
train_text, test_text = text[: -len(text) // 10], text[-len(text) // 10 :]
vocabulary = (
    nn.Vocabulary.of_words(train_text, min_count=3)
    if options.words
    else nn.Vocabulary.of_characters(train_text)
)
length = 32 if options.words else 100
train_windows, test_windows = (
    nn.datasets.text_windows(vocabulary.encode(split_text), length=length)
    for split_text in (train_text, test_text)
)

model = nn.Sequential(
    vocabulary,
    nn.Embedding(len(vocabulary), 64),
    nn.LSTM(options.units, return_sequences=True),
    nn.Dropout(0.2),
    nn.LSTM(options.units, return_sequences=True),
    nn.Dropout(0.2),
    nn.Dense(len(vocabulary)),
    seed=0,
)
optimizer = nn.AdamW(nn.OneCycle(8e-3, epochs=options.epochs, rising=0.1), weight_decay=0.2, clip_norm=1)
model.fit(
    train_windows,
    loss="cross_entropy",
    optimizer=optimizer,
    epochs=options.epochs,
    validation=options.validation,
    precision=options.precision,
)
model.save("char_lstm.safetensors")

generated_tokens, state, rng = list(vocabulary.encode(train_text)[:1]), None, np.random.default_rng(0)
for _ in range(4 * length):
    logits, state = model.step(np.array([generated_tokens[-1:]]), state)
    generated_tokens.append(np.argmax(logits[0, -1] + options.temperature * rng.gumbel(size=len(vocabulary))))
print(vocabulary.decode(generated_tokens))
loss = model.evaluate(test_windows)["loss"]
print(f"test loss: {loss:.3f} nats per token")
