"""The layer that converts text to sequences of token indices."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.arguments import validate_choice, validate_integer
from ..base.arrays import Array, convert_to_numeric
from ..data.texts import convert_to_texts, get_first_rows
from ..data.tokens import split_tokens
from .encoder import _TokenEncoder

UNKNOWN = "<unk>"


class Vocabulary(_TokenEncoder):
    """Maps words or characters to indices: `tokens[i]` has the index i, and 0 is the unknown token.

    As the first layer of a model, it converts N texts to N integer sequences, so that `fit` and `predict`
    accept text. It is saved with the model.

    >>> import fastnn as nn
    >>> texts = ["Good film!", "A bad, bad film"]
    >>> words = nn.Vocabulary.of_words(texts)
    >>> words.decode(words.encode("A good book"))
    'a good <unk>'
    >>> model = nn.Sequential(words, nn.Embedding(len(words), 8), nn.GlobalAvgPool(), nn.Dense(2))
    >>> history = model.fit(texts, ["yes", "no"], loss="cross_entropy", verbose=False)
    """

    _untraced = _TokenEncoder._untraced | {"_tokens", "_token_indices"}

    def __init__(
        self,
        tokens: Sequence[str],
        *,
        unit: str = "word",
        lowercase: bool = False,
        input: str | int | None = None,
    ) -> None:
        super().__init__(input)
        self._unit, self._lowercase = validate_choice("unit", unit, ("word", "character")), bool(lowercase)
        self._tokens = (UNKNOWN, *convert_to_texts("tokens", tokens))
        self._token_indices = {token: index for index, token in enumerate(self._tokens)}
        if isinstance(tokens, str) or len(self._token_indices) < len(self._tokens):
            raise ValueError(
                f"tokens must be a list of distinct strings other than {UNKNOWN!r}, got {tokens!r:.80}. To "
                "collect the tokens of texts, use Vocabulary.of_words"
            )

    @classmethod
    def of_words(
        cls,
        texts: Iterable[str],
        *,
        size: int | None = None,
        min_count: int = 1,
        lowercase: bool = True,
        input: str | int | None = None,
    ) -> Vocabulary:
        """Return a vocabulary of the most frequent words and punctuation marks in `texts`.

        It has at most `size` tokens, including the unknown token. Each occurs at least `min_count` times.
        """
        return cls._create_from_texts(texts, size, min_count, unit="word", lowercase=lowercase, input=input)

    @classmethod
    def of_characters(
        cls,
        texts: Iterable[str],
        *,
        size: int | None = None,
        min_count: int = 1,
        lowercase: bool = False,
        input: str | int | None = None,
    ) -> Vocabulary:
        """Return a vocabulary of the most frequent characters in `texts`, with the options of `of_words`."""
        return cls._create_from_texts(
            texts, size, min_count, unit="character", lowercase=lowercase, input=input
        )

    @classmethod
    def _create_from_texts(
        cls, texts: Iterable[str], size: int | None, min_count: int, **options: Any
    ) -> Vocabulary:
        counts = Counter(
            chain.from_iterable(
                split_tokens(convert_to_texts("texts", texts), options["unit"], options["lowercase"])
            )
        )
        min_count = validate_integer("min_count", min_count)
        tokens = sorted(token for token, count in counts.items() if count >= min_count)
        tokens.sort(key=counts.__getitem__, reverse=True)
        return cls(
            tokens[: None if size is None else validate_integer("size", size, minimum=2) - 1], **options
        )

    @property
    def tokens(self) -> tuple[str, ...]:
        return self._tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} {self._unit}s)"

    def encode(self, texts: Any) -> Any:
        """Return the token indices of one text, or a list of such arrays for several texts.

        A text without tokens is encoded as one unknown token.
        """
        sequences = self._encode_input("texts", texts)
        return sequences[0] if isinstance(texts, str) else sequences

    def decode(self, numbers: ArrayLike) -> str:
        """Return the text of one sequence of token indices. Words are joined by spaces."""
        values = convert_to_numeric("numbers", numbers)
        if values.ndim > 1 or (
            values.size
            and (values.dtype.kind not in "iu" or not 0 <= values.min() <= values.max() < len(self))
        ):
            raise ValueError(
                f"numbers must be one sequence of integers in [0, {len(self)}), got {values!r:.80}"
            )
        return (" " if self._unit == "word" else "").join(
            self._tokens[index] for index in values.ravel().tolist()
        )

    def _compute_checksum(self) -> int:
        return zlib.crc32(ascii((self._unit, self._lowercase, self._tokens)).encode())

    def _accepts_input(self, data: object) -> bool:
        return any(isinstance(row, str) for row in get_first_rows(data))

    def _encode_input(self, name: str, data: object) -> list[Array]:
        get_index, unknown_indices = self._token_indices.get, repeat(0)
        token_lists = split_tokens(convert_to_texts(name, data), self._unit, self._lowercase)
        return [
            np.fromiter(map(get_index, tokens or [UNKNOWN], unknown_indices, strict=False), np.int32)
            for tokens in token_lists
        ]
