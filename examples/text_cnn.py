"""Kim's (2014) sentence CNN with random embeddings, cross-validated on Pang and Lee's movie reviews.

The reviews are the "sentence polarity dataset" at https://www.cs.cornell.edu/people/pabo/movie-review-data.
`nn.load("text_cnn.safetensors", custom=[SentenceCNN])` loads the saved model.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import fastnn as nn
from fastnn import ops


class SentenceCNN(nn.Model):
    def __init__(self, words: nn.Vocabulary) -> None:
        super().__init__(seed=0)
        self.embed = nn.Sequential(words, nn.Embedding(len(words), 128), nn.Dropout(0.5))
        self.filters = [
            nn.Sequential(nn.Conv1D(100, width, padding="same"), nn.ReLU(), nn.GlobalMaxPool())
            for width in (3, 4, 5)
        ]
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Dense(2))

    def forward(self, text: Any) -> Any:
        embeddings = self.embed(text)
        return self.head(ops.concatenate([branch(embeddings) for branch in self.filters]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with rt-polarity.pos and rt-polarity.neg")
    parser.add_argument("--folds", type=int, default=10)
    options = parser.parse_args()

    reviews = [
        (line, label)
        for label in ("pos", "neg")
        for line in (options.data / f"rt-polarity.{label}").read_text("latin-1").strip().split("\n")
    ]
    texts, labels = np.array(reviews).T
    folds, predictions = np.random.default_rng(0).permutation(len(texts)) % options.folds, labels.copy()
    for fold in range(options.folds):
        is_train = folds != fold
        model = SentenceCNN(nn.Vocabulary.of_words(texts[is_train], min_count=2))
        model.fit(
            texts[is_train],
            labels[is_train],
            loss="cross_entropy",
            epochs=10,
            batch_size=50,
            validation=0.05,
            metrics=["accuracy"],
            callbacks=[nn.EarlyStopping(patience=1)],
        )
        predictions[~is_train] = model.predict_classes(texts[~is_train])

    model.save("text_cnn.safetensors")
    for sentence in ("A warm, funny and moving film.", "Dull, and far too long."):
        print(sentence, model.predict_classes(sentence)[0])
    accuracy = 100 * (predictions == labels).mean()
    print(f"accuracy over {options.folds} folds: {accuracy:.1f}%")
