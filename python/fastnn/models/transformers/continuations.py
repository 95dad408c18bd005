"""Converts the prompts of `generate` to tokens, and the generated tokens to the type of each prompt."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Number

import numpy as np

from ...base.arrays import Array
from ...data.texts import convert_to_list
from .generation import GeneratedToken, GenerationOptions, StepFunction, generate_tokens
from .token_codec import IncrementalDecoder, TokenCodec

type Text = str | Array


class Continuations:
    """The continuations of one prompt or of several. The constructor validates them, and computes nothing."""

    def __init__(
        self, prompt: object, codec: TokenCodec, options: GenerationOptions, run_step: StepFunction
    ) -> None:
        self._is_single = _is_single_prompt(prompt)
        self._end_tokens = options.end_tokens
        self._decoders: list[IncrementalDecoder | None] = []
        prompts = []
        for index, text in enumerate([prompt] if self._is_single else convert_to_list("prompt", prompt)):
            name = "prompt" if self._is_single else f"prompt[{index}]"
            prompts.append(tokens := codec.encode_prompt(name, text))
            options.check_length(name, tokens)
            self._decoders.append(
                IncrementalDecoder(codec.tokenizer, tokens.tolist() if text else [])
                if isinstance(text, str) and codec.tokenizer is not None
                else None
            )
        self._steps = generate_tokens(run_step, prompts, options)

    def iter_chunks(self) -> Iterator[Text | list[Text]]:
        """Yield a chunk for each step that has one. For several prompts, some in the list may be empty."""
        for step in self._steps:
            chunks = self._create_empty_chunks()
            for item in step:
                chunks[item[0]] = self._convert_token(item)
            if any(map(len, chunks)):
                yield chunks[0] if self._is_single else chunks

    def join_chunks(self) -> Text | list[Text]:
        rows = [[chunk] for chunk in self._create_empty_chunks()]
        for step in self._steps:
            for item in step:
                rows[item[0]].append(self._convert_token(item))
        texts: list[Text] = [
            np.concatenate(row) if decoder is None else "".join(map(str, row))
            for row, decoder in zip(rows, self._decoders, strict=True)
        ]
        return texts[0] if self._is_single else texts

    def _create_empty_chunks(self) -> list[Text]:
        return [np.zeros(0, np.int32) if decoder is None else "" for decoder in self._decoders]

    def _convert_token(self, item: GeneratedToken) -> Text:
        index, token, is_last = item
        if (decoder := self._decoders[index]) is None:
            return np.array([token], np.int32)
        return decoder.decode_tokens([] if token in self._end_tokens else [token], is_final=is_last)


def _is_single_prompt(prompt: object) -> bool:
    if isinstance(prompt, str | bytes | Mapping) or not isinstance(prompt, Iterable):
        return True
    if isinstance(prompt, list | tuple):
        return bool(prompt) and isinstance(prompt[0], Number)
    if isinstance(prompt, Iterator) or np.ndim(prompt) > 1:  # type: ignore[arg-type]
        return False
    return np.asarray(prompt).dtype.kind in "biuf"
