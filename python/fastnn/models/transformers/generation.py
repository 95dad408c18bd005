"""The decoding loop, which continues batches of token sequences one token at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...base.arrays import Array
from ...execution.stepping import State
from .sampling import Sampler, create_generators, penalize_tokens

# More rows no longer amortize reading the weights, and only enlarge the KV cache.
_MAX_ROW_COUNT = 32
# Prompts are read in steps of about this many tokens, which bounds memory and the delay of Ctrl-C.
_MAX_STEP_TOKEN_COUNT = 512

# Maps new tokens and a state to each row's logits if needed, or else its next token, and the next state.
type StepFunction = Callable[[Array | list[Array], State | None], tuple[Array, State]]


@dataclass(frozen=True)
class GenerationOptions:
    """The validated arguments of `LanguageModel.generate`."""

    max_new_tokens: int
    sampler: Sampler
    seed: int
    end_tokens: tuple[int, ...]
    context_length: int | None
    sliding_window: bool
    repetition_penalty: float

    @property
    def needs_logits(self) -> bool:
        """Whether a step must return the logits, since their argmax does not determine the next token."""
        return not self.sampler.is_greedy or self.repetition_penalty != 1

    def check_length(self, name: str, prompt: Array) -> None:
        """The last new token is never an input, so it needs no position."""
        limit = self.context_length
        if limit is not None and not self.sliding_window and len(prompt) + self.max_new_tokens - 1 > limit:
            raise ValueError(
                f"{name} has {len(prompt)} tokens and max_new_tokens is {self.max_new_tokens}, which needs "
                f"more than the context length of {limit}: reduce one, or pass sliding_window=True"
            )


@dataclass(eq=False)
class _Sequence:
    index: int  # of its prompt
    context: list[int]
    generator: np.random.Generator
    cached_count: int = 0  # of the tokens in `context` that the state includes
    generated_count: int = 0
    is_finished: bool = False


# The index of a prompt, its next token, and whether that is its last.
type GeneratedToken = tuple[int, int, bool]


def generate_tokens(
    run_step: StepFunction, prompts: Sequence[Array], options: GenerationOptions
) -> Iterator[list[GeneratedToken]]:
    """Yield the new tokens of each step."""
    generators, context_length = create_generators(options.seed, prompts), options.context_length or 0
    sequences = [
        _Sequence(index, prompt[-context_length:].tolist(), generators[index])
        for index, prompt in enumerate(prompts if options.max_new_tokens else ())
    ]
    for start in range(0, len(sequences), _MAX_ROW_COUNT):
        batch = _Batch(sequences[start : start + _MAX_ROW_COUNT], options)
        while not all(sequence.is_finished for sequence in batch.sequences):
            yield batch.advance_sequences(run_step)


class _Batch:
    """Sequences and their state. Some can still be reading their prompts while others generate."""

    def __init__(self, sequences: list[_Sequence], options: GenerationOptions) -> None:
        self.sequences, self._options = sequences, options
        self._state: State | None = None

    def advance_sequences(self, run_step: StepFunction) -> list[GeneratedToken]:
        self._remove_finished_rows()
        self._slide_full_windows()
        outputs, self._state = run_step(self._take_inputs(), self._state)
        return [
            self._append_token(sequence, output)
            for sequence, output in zip(self.sequences, outputs, strict=True)
            if not sequence.is_finished and sequence.cached_count == len(sequence.context)
        ]

    def _take_inputs(self) -> Array | list[Array]:
        """Return the next uncached tokens of each row. The output of a finished row is ignored."""
        reading_count = sum(len(sequence.context) > sequence.cached_count + 1 for sequence in self.sequences)
        max_length, rows = _MAX_STEP_TOKEN_COUNT // max(reading_count, 1), []
        for sequence in self.sequences:
            rows.append(sequence.context[sequence.cached_count : sequence.cached_count + max_length] or [0])
            sequence.cached_count += len(rows[-1])
        if len(set(map(len, rows))) == 1:
            return np.array(rows, np.int32)
        return [np.array(row, np.int32) for row in rows]

    def _append_token(self, sequence: _Sequence, output: Array) -> GeneratedToken:
        options = self._options
        if options.repetition_penalty != 1:
            output = penalize_tokens(output, sequence.context, options.repetition_penalty)
        token = (
            options.sampler.draw_token(output, sequence.generator) if options.needs_logits else int(output)
        )
        sequence.context.append(token)
        sequence.generated_count += 1
        sequence.is_finished = (
            token in options.end_tokens or sequence.generated_count == options.max_new_tokens
        )
        return sequence.index, token, sequence.is_finished

    def _remove_finished_rows(self) -> None:
        """This copies the state, so it waits for a quarter of the rows, or for one that has no room left."""
        finished = [sequence for sequence in self.sequences if sequence.is_finished]
        is_full = any(sequence.cached_count == self._options.context_length for sequence in finished)
        if self._state is not None and (is_full or 4 * len(finished) >= len(self.sequences)):
            rows = [row for row, sequence in enumerate(self.sequences) if not sequence.is_finished]
            self.sequences = [self.sequences[row] for row in rows]
            self._state = {name: array[rows] for name, array in self._state.items()}

    def _slide_full_windows(self) -> None:
        """Restart each row that exceeds the context length from the last half of its context."""
        if (limit := self._options.context_length) is None or self._state is None:
            return
        rows = [row for row, sequence in enumerate(self.sequences) if len(sequence.context) > limit]
        for sequence in map(self.sequences.__getitem__, rows):
            sequence.context, sequence.cached_count = sequence.context[-max(limit // 2, 1) :], 0
        if len(rows) == len(self.sequences):
            self._state = None
        elif rows:
            self._state = {name: array.copy() for name, array in self._state.items()}
            for array in self._state.values():
                array[rows] = 0  # the state of an empty sequence
