"""Converts texts to the inputs and targets of next-token prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...base.arrays import Array, convert_to_numeric
from ...base.dataframes import is_frame
from ...data.texts import convert_to_list, get_first_rows
from .token_codec import TokenCodec

IGNORED_LABEL = -100


class Examples(NamedTuple):
    """The arguments `x`, `y` and `sample_weight` of `Model.fit`."""

    x: Any
    y: Any
    sample_weight: Any


def holds_texts(x: object, y: object) -> bool:
    """Return whether `x` holds texts, and is neither a data set nor inputs whose targets are `y`."""
    if y is not None:
        return any(isinstance(row, str) for row in get_first_rows(y))
    rows = get_first_rows(x)
    if rows and isinstance(rows[0], tuple):
        return any(isinstance(part, str) for part in rows[0])
    return bool(rows) or isinstance(x, list | np.ndarray) or is_frame(x)


def reject_unshifted_targets(name: str, x: object, y: object) -> None:
    """Raise if `y` repeats the tokens `x`, as the `labels` of the Transformers library do."""
    if not isinstance(x, list | np.ndarray) or not isinstance(y, list | np.ndarray):
        return
    is_shifted = True  # a repetition of one token is both shifted and unshifted
    for tokens, labels in zip(map(np.asarray, x), map(np.asarray, y), strict=False):
        if tokens.ndim != 1 or tokens.shape != labels.shape:
            return
        is_ignored = labels == IGNORED_LABEL
        if not np.all(is_ignored | (labels == tokens)):
            return
        is_shifted &= bool(np.all(is_ignored[:-1] | (labels[:-1] == tokens[1:])))
    if not is_shifted:
        raise ValueError(
            f"the targets of {name} equal its tokens, expected the next token at each position: omit the "
            "targets, or pass tokens[:, :-1] and labels[:, 1:]"
        )


@dataclass(frozen=True)
class ExampleBuilder:
    """Each token of a text but the first is the target of exactly one position."""

    codec: TokenCodec
    max_length: int | None  # of an input
    appended_tokens: tuple[int, ...]  # to each string

    def create_examples(self, name: str, x: Any, y: object, sample_weight: object) -> Examples:
        """Split each text in `x` into windows. `y` is None, or has a completion for each prompt in `x`."""
        is_single = isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind in "iu"
        rows = [x] if is_single else convert_to_list(name, x)
        if not rows:
            raise ValueError(f"{name} has no rows, expected at least one text")
        if y is not None:
            if len(completions := convert_to_list("y", y)) != len(rows):
                raise ValueError(f"y has {len(completions)} completions, but {name} has {len(rows)} prompts")
            rows = list(zip(rows, completions, strict=True))
        inputs, targets, row_indices = [], [], []
        for index, row in enumerate(rows):
            tokens, labels = self._encode_row(f"{name}[{index}]", row)
            window_length = self.max_length or len(labels)
            for start in range(0, len(labels), window_length):
                inputs.append(tokens[start : start + window_length])
                targets.append(labels[start : start + window_length])
                row_indices.append(index)
        if sample_weight is None:
            return Examples(inputs, targets, None)
        weights = convert_to_numeric("sample_weight", sample_weight)
        if weights.shape != (len(rows),):
            raise ValueError(
                f"sample_weight must have one value for each of the {len(rows)} texts, got the shape "
                f"{weights.shape}"
            )
        return Examples(inputs, targets, weights[row_indices])

    def _encode_row(self, name: str, row: object) -> tuple[Array, Array]:
        """Return the inputs and the targets of one text or one pair."""
        if isinstance(row, Mapping):
            if not row.keys() >= {"prompt", "completion"}:
                raise ValueError(f"{name} has the keys {list(row)}, expected 'prompt' and 'completion'")
            return self._encode_pair(name, row["prompt"], row["completion"])
        if isinstance(row, tuple):
            if len(row) != 2:
                raise ValueError(f"{name} is a tuple of {len(row)} items, expected (prompt, completion)")
            return self._encode_pair(name, *row)
        tokens = self._append_tokens(self.codec.encode_text(name, row), row)
        if len(tokens) < 2:
            raise ValueError(
                f"{name} has {len(tokens)} tokens, expected at least 2, since the first is not predicted: "
                f"got {row!r:.60}"
            )
        return tokens[:-1], tokens[1:]

    def _encode_pair(self, name: str, prompt: object, completion: object) -> tuple[Array, Array]:
        prompt_tokens = self.codec.encode_prompt(f"the prompt of {name}", prompt)
        completion_tokens = self.codec.encode_completion(f"the completion of {name}", completion, prompt)
        tokens = self._append_tokens(np.concatenate([prompt_tokens, completion_tokens]), completion)
        if len(tokens) == len(prompt_tokens):
            raise ValueError(
                f"the completion of {name} has no tokens, expected at least 1: got {completion!r}"
            )
        if self.max_length is not None and len(tokens) - 1 > self.max_length:
            raise ValueError(
                f"the prompt and completion of {name} have {len(tokens) - 1} input tokens, expected at most "
                f"max_length={self.max_length}: a pair is not split"
            )
        labels = tokens[1:].copy()
        labels[: len(prompt_tokens) - 1] = IGNORED_LABEL
        return tokens[:-1], labels

    def _append_tokens(self, tokens: Array, text: object) -> Array:
        if not isinstance(text, str) or (text and tuple(tokens[-1:]) == self.appended_tokens):
            return tokens
        return np.concatenate([tokens, np.array(self.appended_tokens, np.int32)])
