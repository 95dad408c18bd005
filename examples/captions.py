"""Image captioning with a CNN encoder, an LSTM decoder and beam search. scenes.py generates a dataset.

`nn.load("captions.safetensors", custom=[Captioner, Decoder])` loads the saved model.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fastnn as nn
from fastnn import ops

BOUNDARY_TOKEN = "|"  # starts and ends each caption


class Captioner(nn.Model):
    def __init__(self, words: nn.Vocabulary) -> None:
        super().__init__(seed=0)
        stages = (
            nn.Sequential(nn.Conv2D(filters, 3, padding="same"), nn.ReLU(), nn.MaxPool2D(2))
            for filters in (16, 32, 64)
        )
        self.encoder = nn.Sequential(
            nn.Rescale(1 / 255), *stages, nn.Flatten(), nn.Dropout(0.2), nn.Dense(128), nn.LayerNorm()
        )
        self.decoder = Decoder(words)

    def forward(self, image: Any, previous_tokens: Any) -> Any:
        return self.decoder(self.encoder(image), previous_tokens)


class Decoder(nn.Model):
    def __init__(self, words: nn.Vocabulary) -> None:
        self.words, self.embed = words, nn.Embedding(len(words), 128)
        self.rest = nn.Sequential(nn.LSTM(128, return_sequences=True), nn.Dense(len(words)))

    def forward(self, image_embedding: Any, previous_tokens: Any) -> Any:
        return self.rest(self.embed(previous_tokens) + image_embedding[:, None])


def load_split(directory: Path) -> tuple[np.ndarray, list[str]]:
    table = pd.read_csv(directory / "captions.csv")
    files = [directory / file for file in table["file"]]
    return nn.datasets.load_image(files, size=56, channels=1), [
        f"{BOUNDARY_TOKEN} {text} {BOUNDARY_TOKEN}" for text in table["caption"]
    ]


def generate_caption(model: Captioner, image: np.ndarray, beam_width: int = 3) -> str:
    """Extend the `beam_width` most probable prefixes until the most probable one ends, and return it."""
    vocabulary, image_embedding = model.decoder.words, model.encoder.predict(image[None])
    beams, scores, state = vocabulary.encode(BOUNDARY_TOKEN)[None], np.zeros(1), None
    while beams.shape[1] < 2 or (beams[0, -1] != beams[0, 0] and beams.shape[1] < 30):
        logits, state = model.decoder.step((image_embedding.repeat(len(beams), axis=0), beams[:, -1:]), state)
        candidate_scores = scores[:, None] + ops.log_softmax(logits[:, 0])
        has_ended = (beams[:, 1:] == beams[0, 0]).any(axis=1)  # finished beams keep their score
        candidate_scores[has_ended] = -np.inf
        candidate_scores[has_ended, beams[0, 0]] = scores[has_ended]
        beam_indices, tokens = np.unravel_index(
            np.argsort(-candidate_scores, axis=None)[:beam_width], candidate_scores.shape
        )
        beams, scores = np.column_stack([beams[beam_indices], tokens]), candidate_scores[beam_indices, tokens]
        state = {name: values[beam_indices] for name, values in state.items()}
    return vocabulary.decode(beams[0]).strip(f"{BOUNDARY_TOKEN} ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a directory with train/ and test/, each with images and captions.csv"
    )
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()

    (images, texts) = load_split(options.data / "train")
    (test_images, test_texts) = load_split(options.data / "test")
    vocabulary = nn.Vocabulary.of_words(texts)
    model, tokens = Captioner(vocabulary), vocabulary.encode(texts)
    model.fit(
        (images, [caption[:-1] for caption in tokens]),
        [caption[1:] for caption in tokens],
        loss="cross_entropy",
        optimizer=nn.AdamW(nn.OneCycle(3e-3, epochs=options.epochs), clip_norm=1),
        epochs=options.epochs,
        validation=0.05,
        metrics=["accuracy"],
    )
    model.save("captions.safetensors")

    predicted_captions = [generate_caption(model, image) for image in test_images]
    expected_captions = [vocabulary.decode(caption[1:-1]) for caption in vocabulary.encode(test_texts)]
    exact_match = 100 * np.mean(np.array(predicted_captions) == expected_captions)
    print(f"test: {exact_match:.1f}% exact match")
    nn.plot.images(test_images, predicted_captions, count=8, columns=4).figure.savefig("captions.png")
