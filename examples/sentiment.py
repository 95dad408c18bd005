"""Fine-tune MiniLM on Pang and Lee's movie reviews, and evaluate it on a held-out tenth.

The reviews are the "sentence polarity dataset" at https://www.cs.cornell.edu/people/pabo/movie-review-data.
"""

import argparse
from pathlib import Path

import numpy as np

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the directory with rt-polarity.pos and rt-polarity.neg")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--epochs", type=int, default=2)
options = parser.parse_args()

reviews = [
    (line, label)
    for label in ("pos", "neg")
    for line in (options.data / f"rt-polarity.{label}").read_text("latin-1").strip().split("\n")
]
texts, labels = np.array(reviews).T
is_test = np.random.default_rng(0).permutation(len(texts)) % 10 == 0

model = nn.models.TextClassifier.from_pretrained(options.model, classes=2, seed=0)
optimizer = nn.AdamW(nn.OneCycle(1e-4, epochs=options.epochs, rising=0.1))
model.fit(texts[~is_test], labels[~is_test], optimizer=optimizer, epochs=options.epochs)
model.save("sentiment.safetensors")

for sentence in ("A warm, funny and moving film.", "Dull, and far too long."):
    print(sentence, model.predict_classes(sentence)[0])
accuracy = 100 * (model.predict_classes(texts[is_test]) == labels[is_test]).mean()
print(f"test accuracy: {accuracy:.1f}%")
