"""Converts between the texts of a language model's callers and its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...base.arrays import Array, convert_to_numeric
from ...layers.vocabulary import Vocabulary
from .tokenizer import Tokenizer

_REPLACEMENT_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class TokenCodec:
    """A text is a string or a sequence of token indices. Errors refer to it as `name`."""

    tokenizer: Tokenizer | Vocabulary | None
    vocabulary_size: int
    start_token: int | None

    def encode_text(self, name: str, text: object) -> Array:
        """Return the tokens of `text`. Those of a string include any that the tokenizer adds."""
        if isinstance(text, Mapping):
            raise TypeError(
                f"{name} must be a string or a sequence of integer tokens, got {text!r:.60}. Chat templates "
                "are not applied: format the messages as one string"
            )
        tokens = (
            self._tokenize_string(name, text) if isinstance(text, str) else convert_to_numeric(name, text)
        )
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(f"{name} must be a string or a sequence of integer tokens, got {text!r:.60}")
        if (invalid_tokens := tokens[(tokens < 0) | (tokens >= self.vocabulary_size)]).size:
            raise ValueError(
                f"{name} has the token {invalid_tokens[0]}, expected an integer in "
                f"[0, {self.vocabulary_size})"
            )
        return tokens.astype(np.int32, copy=False)

    def encode_prompt(self, name: str, prompt: object) -> Array:
        """Like `encode_text`, but an empty prompt gives the start token."""
        if len(tokens := self.encode_text(name, prompt)):
            return tokens
        if self.start_token is None:
            raise ValueError(
                f"{name} has no tokens and the model's start_token is None, expected at least 1 token: got "
                f"{prompt!r}"
            )
        return self.encode_text("start_token", [self.start_token])

    def encode_completion(self, name: str, completion: object, prompt: object) -> Array:
        """Return the tokens that follow those of `prompt`.

        They are those of the joined text where possible, since a tokenizer may begin each text with a space.
        """
        if not isinstance(completion, str):
            return self.encode_text(name, completion)
        for prefix in (prompt if isinstance(prompt, str) else "", ""):
            prefix_tokens, tokens = (
                self.encode_text(name, prefix),
                self.encode_text(name, prefix + completion),
            )
            if np.array_equal(tokens[: len(prefix_tokens)], prefix_tokens):
                return tokens[len(prefix_tokens) :]
        return tokens

    def _tokenize_string(self, name: str, text: str) -> Array:
        if self.tokenizer is None:
            raise TypeError(
                f"{name} must be a token array, since the model has no tokenizer, got {text!r:.60}"
            )
        if isinstance(self.tokenizer, Vocabulary) and not text:  # which would give the unknown token
            return np.zeros(0, np.int32)
        return self.tokenizer._encode_input(name, text)[0]


class IncrementalDecoder:
    """Converts generated tokens to the text that follows `context`, in whole characters.

    A token's text depends on the tokens before it, so each chunk is decoded after the previous one.
    """

    def __init__(self, tokenizer: Tokenizer | Vocabulary, context: list[int]) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._pending: list[int] = []

    def decode_tokens(self, tokens: list[int], *, is_final: bool) -> str:
        """Return the new text. Unless `is_final`, tokens that end inside a UTF-8 character are retained."""
        self._pending += tokens
        if not self._pending:
            return ""
        prefix_length = len(self._tokenizer.decode(self._context))
        text = self._tokenizer.decode(self._context + self._pending)[prefix_length:]
        if not is_final and (not text or text.endswith(_REPLACEMENT_CHARACTER)):
            return ""
        self._context, self._pending = self._pending, []
        return text
