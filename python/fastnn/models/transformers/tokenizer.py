"""The layer that converts text to the token indices of a pretrained model."""

import zlib
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.arguments import validate_choice, validate_integer
from ...base.arrays import Array, convert_to_numeric
from ...data.texts import convert_to_list, get_first_rows
from ...layers.encoder import _TokenEncoder
from .tokenizer_backend import BackendOptions, TokenizerBackend


class Tokenizer(_TokenEncoder):
    """Converts texts, or pairs of texts, to token indices. Token arrays pass through.

    `definition` is the text of a tokenizer.json, whose padding and truncation are ignored. `prompt`
    is put before each text or pair. Tokens beyond `max_length`, which includes the special tokens, are
    removed at `truncation_side`, from the longer text of a pair first.

    With `token_types`, a pair gives the shape (T, 2), with the token types in the second column.
    `split_special_tokens` treats the text of a special token as ordinary text.
    """

    _untraced = _TokenEncoder._untraced | {"_definition", "_backend"}

    def __init__(
        self,
        definition: str,
        *,
        max_length: int | None = None,
        truncation_side: str = "right",
        prompt: str = "",
        token_types: bool = False,
        split_special_tokens: bool = False,
        input: str | int | None = None,
    ) -> None:
        super().__init__(input)
        if not isinstance(definition, str):
            raise TypeError(f"definition must be the text of a tokenizer.json, got {definition!r:.60}")
        self._definition, self._split_special_tokens = definition, bool(split_special_tokens)
        self._backend: TokenizerBackend | None = None
        self.max_length, self.truncation_side, self.prompt = max_length, truncation_side, prompt
        self.token_types = bool(token_types)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "max_length" and value is not None:
            value = validate_integer(name, value)
        elif name == "truncation_side":
            validate_choice(name, value, ("left", "right"))
        elif name == "prompt" and not isinstance(value, str):
            raise TypeError(f"prompt must be a string, got {value!r:.60}")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_backend": None}

    def __len__(self) -> int:
        return self._get_backend().token_count

    def __repr__(self) -> str:
        return f"Tokenizer(max_length={self.max_length})"

    def encode(self, texts: Any) -> Any:
        """Return the token indices of one text, or a list of such arrays for several texts or pairs."""
        sequences = self._encode_input("texts", texts)
        return sequences[0] if isinstance(texts, str) else sequences

    def decode(self, tokens: ArrayLike, *, skip_special_tokens: bool = False) -> str:
        """Return the text of one sequence of token indices. An index without a token is omitted."""
        values = convert_to_numeric("tokens", tokens)
        if values.ndim > 1 or (
            values.size and (values.dtype.kind not in "iu" or not 0 <= values.min() <= values.max() < 2**31)
        ):
            raise ValueError(f"tokens must be one sequence of token indices, got {values!r:.80}")
        return self._get_backend().decode_tokens(values.ravel().tolist(), skip_special_tokens)

    def _get_backend(self) -> TokenizerBackend:
        """Return the compiled definition. A model that only gets token arrays never needs it."""
        options = BackendOptions(self.max_length, self.truncation_side, self._split_special_tokens)
        if self._backend is None or self._backend.options != options:
            self._backend = TokenizerBackend(self._definition, options)
        return self._backend

    def _compute_checksum(self) -> int:
        return zlib.crc32(self._definition.encode())

    def _accepts_input(self, data: object) -> bool:
        if isinstance(data, np.ndarray) and data.ndim == 2:
            data = list(data[:1])
        return any(isinstance(row, str) or _is_text_sequence(row) for row in get_first_rows(data))

    def _encode_input(self, name: str, data: object) -> list[Array]:
        rows, backend = convert_to_list(name, data), self._get_backend()
        has_pairs = bool(rows) and _is_text_sequence(rows[0])
        if self.max_length is not None and self.max_length <= backend.special_token_counts[has_pairs]:
            raise ValueError(
                f"max_length must exceed the {backend.special_token_counts[has_pairs]} special tokens of "
                f"each row of {name}, got {self.max_length}"
            )
        sequences = []
        for index, row in enumerate(rows):
            texts = list(row) if has_pairs and _is_text_sequence(row) else [row]
            if len(texts) != 1 + has_pairs or not all(isinstance(text, str) for text in texts):
                raise TypeError(
                    f"{name} must hold only strings or only pairs of strings, but row {index} has {row!r:.60}"
                )
            try:
                "".join(texts).encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"row {index} of {name} is not valid Unicode: {error}") from None
            tokens, types = backend.encode_texts(self.prompt + texts[0], *texts[1:])
            has_types = has_pairs and self.token_types
            sequences.append(np.array(np.column_stack([tokens, types]) if has_types else tokens, np.int32))
        return sequences


def _is_text_sequence(row: Any) -> bool:
    is_sequence = isinstance(row, list | tuple) or len(getattr(row, "shape", ())) == 1
    return is_sequence and any(isinstance(item, str) for item in islice(row, 2))
