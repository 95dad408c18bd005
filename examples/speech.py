"""Speech recognition with a bidirectional LSTM: classify single digits, then transcribe sequences with CTC.

The recordings are by Jackson et al.: https://github.com/Jakobovski/free-spoken-digit-dataset.
"""

import argparse
from pathlib import Path

import numpy as np

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "data", type=Path, help="a directory of digit_speaker_index.wav; indices 0 to 4 are the test set"
)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--strings", type=int, default=2000, help="number of digit sequences to train on")
options = parser.parse_args()

files = np.array(sorted(options.data.glob("*.wav")))
digits, _, recording_indices = np.array([file.stem.split("_") for file in files]).T
digits, is_test, rng = digits.astype(int), recording_indices.astype(int) < 5, np.random.default_rng(0)
spectrograms = nn.datasets.log_mel(files)


def create_digit_sequences(
    indices: np.ndarray, sequence_count: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the features and labels of sequences of 2 to 5 recordings sampled from `indices`."""
    selections = [rng.choice(indices, rng.integers(2, 6)) for _ in range(sequence_count)]
    return [np.concatenate([spectrograms[index] for index in selection]) for selection in selections], [
        digits[selection] for selection in selections
    ]


def train_model(x: list[np.ndarray], y: object, loss: str, *head: nn.Layer) -> nn.Model:
    model = nn.Sequential(
        nn.Normalize(),
        nn.Conv1D(96, 5, stride=2, padding="same"),
        nn.BatchNorm(),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.LSTM(96, bidirectional=True, return_sequences=True),
        nn.Dropout(0.2),
        *head,
        seed=0,
    )
    optimizer = nn.AdamW(nn.OneCycle(5e-3, epochs=options.epochs), clip_norm=1)
    model.fit(x, y, loss=loss, optimizer=optimizer, epochs=options.epochs, validation=0.05)
    model.save(f"speech_{loss}.safetensors")
    return model


train_indices, test_indices = np.flatnonzero(~is_test), np.flatnonzero(is_test)
classifier = train_model(
    [spectrograms[index] for index in train_indices],
    digits[train_indices],
    "cross_entropy",
    nn.GlobalAvgPool(),
    nn.Dense(10),
)
accuracy = 100 * np.mean(
    classifier.predict_classes([spectrograms[index] for index in test_indices]) == digits[test_indices]
)

transcriber = train_model(*create_digit_sequences(train_indices, options.strings), "ctc", nn.Dense(10 + 1))
test_sequences, references = create_digit_sequences(test_indices, options.strings // 4)
transcriptions = transcriber.predict_classes(test_sequences)
for reference, transcription in zip(references[:5], transcriptions, strict=False):
    print(f"{reference} is transcribed as {transcription}")
digit_error_rate = 100 * nn.error_rate(references, transcriptions)
print(
    f"test: {accuracy:.1f}% accuracy on single digits, {digit_error_rate:.1f}% digit error rate on sequences"
)
