"""The only calls of the `tokenizers` library.

Its release 1.0 changed the API, and the Transformers library needs an earlier one, so an environment can have
either. Both read the same JSON.
"""

from typing import Any, NamedTuple

import numpy as np

from ...base.optional import import_optional


class BackendOptions(NamedTuple):
    max_length: int | None
    truncation_side: str
    split_special_tokens: bool


class TokenizerBackend:
    """The tokenizer that the JSON text `definition` describes, without padding."""

    def __init__(self, definition: str, options: BackendOptions) -> None:
        library, self.options = import_optional("tokenizers", "tokenizing text"), options
        self._is_compiled = not library.__version__.startswith("0.")
        try:
            tokenizer = library.Tokenizer.from_str(definition)
            if self._is_compiled:
                tokenizer.padding = None
                tokenizer.truncation = library.Truncation(
                    options.max_length or 2**31, direction=options.truncation_side
                )
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
                tokenizer.encode_special_tokens = options.split_special_tokens
        except Exception as error:  # before 1.0, the library raises no subclass
            raise ValueError(f"the tokenizer's definition is invalid: {error}") from error
        self._tokenizer: Any = tokenizer
        self.token_count: int = tokenizer.get_vocab_size()
        # The tokens that are added to one text, and to a pair.
        self.special_token_counts = len(self.encode_texts("")[0]), len(self.encode_texts("", "")[0])

    def decode_tokens(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens))

    def encode_texts(self, *texts: str) -> tuple[list[int], list[int]]:
        """Return the tokens and token types of one text or a pair.

        Encoding a whole batch would start a thread pool, after which forking prints warnings.
        """
        max_length, side, split_special_tokens = self.options
        if self._is_compiled:
            encoding = self._tokenizer.encode(
                texts if len(texts) > 1 else texts[0], encode_special_tokens=split_special_tokens
            )
            return encoding.ids, encoding.type_ids
        encoding = self._tokenizer.encode(*texts)
        if max_length is None or len(encoding) <= max_length:
            return encoding.ids, encoding.type_ids
        # This release's own truncation of a pair takes time quadratic in the length.
        indices = _find_truncated_indices(encoding.sequence_ids, max_length, side)
        return np.delete(encoding.ids, indices).tolist(), np.delete(encoding.type_ids, indices).tolist()


def _find_truncated_indices(text_indices: list[int | None], max_length: int, side: str) -> list[int]:
    """`text_indices` has 0 or 1 for each token of the first or second text, and None for an added one."""
    capacity = max(max_length - text_indices.count(None), 0)
    shorter, longer = sorted(
        ([index for index, item in enumerate(text_indices) if item == text] for text in (0, 1)), key=len
    )
    shorter_length = min(len(shorter), capacity // 2)
    step = 1 if side == "right" else -1
    return shorter[::step][shorter_length:] + longer[::step][capacity - shorter_length :]
