"""Causal language models: training on texts, and generation."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from ...base.arguments import validate_float, validate_integer
from ...base.arrays import Array
from ...execution.stepping import State
from ...execution.summary import trace_shapes
from ...graph.nodes import Value
from ...layers.base import Layer
from ...layers.embedding import Embedding
from ...layers.positions import PositionalEmbedding
from ...layers.transformer import TransformerBlock
from ...layers.vocabulary import Vocabulary
from ...model import Model
from ...objectives.losses import CrossEntropy
from ...objectives.objective import Objective
from ...passes.precision import resolve_precision
from ...training.history import History
from ...training.profile import KernelTime
from .checkpoint import Checkpoint
from .continuations import Continuations
from .decoder import TransformerDecoder
from .decoder_checkpoints import load_decoder
from .examples import IGNORED_LABEL, ExampleBuilder, Examples, holds_texts, reject_unshifted_targets
from .generation import GenerationOptions
from .generation_config import read_generation_config
from .next_token import NextTokenFunctions
from .sampling import Sampler
from .token_codec import TokenCodec
from .tokenizer import Tokenizer
from .tokenizer_files import read_tokenizer

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# A training step stores about 1 MB for each token in a model of 135 million parameters.
_BATCH_TOKEN_COUNT, _MAX_BATCH_SIZE = 2048, 32


class LanguageModel(Model):
    """Trains and samples a causal `network` from tokens (N, T) to next-token logits (N, T, vocabulary size).

    Each text is a string, which needs a `tokenizer`, or an array of tokens. `context_length` is the largest
    number of input tokens, by default that of the network's `PositionalEmbedding` if it has one.
    `start_token` replaces an empty prompt. `end_tokens` and `repetition_penalty` are defaults of `generate`.

    >>> import fastnn as nn
    >>> characters = nn.Vocabulary.of_characters(["abc"])
    >>> block = nn.TransformerBlock(2, 32, causal=True)
    >>> network = nn.Sequential(nn.Embedding(4, 16), nn.PositionalEmbedding(16), block, nn.Dense(4))
    >>> model = nn.models.LanguageModel(network, tokenizer=characters, seed=0)
    >>> history = model.fit("abc" * 100, optimizer=nn.Adam(0.01), epochs=20, verbose=False)
    >>> model.generate("ab", max_new_tokens=7, temperature=0)
    'cabcabc'
    """

    _untraced = Model._untraced | {"_next_token_functions"}
    _next_token_functions: dict[bool, NextTokenFunctions]  # by whether they are greedy

    def __new__(cls, *_: object, **__: object) -> Self:
        model = super().__new__(cls)
        model._next_token_functions = {
            is_greedy: NextTokenFunctions(model, is_greedy=is_greedy) for is_greedy in (False, True)
        }
        return model

    def __init__(
        self,
        network: Layer,
        *,
        tokenizer: Tokenizer | Vocabulary | None = None,
        context_length: int | None = None,
        start_token: int | None = None,
        end_tokens: int | Sequence[int] = (),
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed=seed)
        if not isinstance(network, Layer):
            raise TypeError(
                f"network must be a layer, got {network!r:.60}. For a checkpoint, call from_pretrained"
            )
        if not isinstance(tokenizer, Tokenizer | Vocabulary | None):
            raise TypeError(f"tokenizer must be a Vocabulary, a Tokenizer or None, got {tokenizer!r:.60}")
        _require_causal_blocks(network)
        self.network = network
        self.tokenizer = tokenizer
        self.context_length = context_length
        self.start_token = start_token
        self.end_tokens = end_tokens
        self.repetition_penalty = repetition_penalty
        self._training.set_objective(self._resolve_objective("cross_entropy"))

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("context_length", "start_token") and value is not None:
            value = validate_integer(name, value, minimum=int(name == "context_length"))
        elif name == "repetition_penalty":
            value = _validate_penalty(value)
        super().__setattr__(name, _validate_end_tokens(value) if name == "end_tokens" else value)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: item for name, item in super().__getstate__().items() if name != "_next_token_functions"
        }

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *, seed: int | None = None) -> Self:
        """Load a GPT-2 or Llama checkpoint, such as "distilbert/distilgpt2", or one in a directory.

        Without tokenizer files, the model takes only token arrays.
        """
        checkpoint = Checkpoint(name)
        network, context_length = load_decoder(checkpoint)
        generation = read_generation_config(checkpoint, network.embedding.vocabulary_size)
        model = cls(
            network,
            tokenizer=read_tokenizer(checkpoint)
            if any(map(checkpoint.find_file, _TOKENIZER_FILES))
            else None,
            context_length=context_length,
            seed=seed,
            **generation._asdict(),
        )
        trace_shapes(model, network.embedding._input_shape)
        return model

    def forward(self, tokens: Value) -> Value:
        logits: Value = self.network(tokens if self.tokenizer is None else self.tokenizer(tokens))
        return logits

    def generate(
        self,
        prompt: Any,
        *,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        end_tokens: int | Sequence[int] | None = None,
        sliding_window: bool = False,
        stream: bool = False,
        precision: str = "float32",
    ) -> Any:
        """Return the continuation: a string for a string, tokens for tokens, and a list for several prompts.

        A `temperature` of 0 selects the most probable token. Otherwise, a token is drawn from the `top_k`
        most probable ones, and among those from the fewest whose probabilities sum to `top_p`. `seed` makes
        the draws repeatable. A continuation ends at one of `end_tokens`, by default the model's, which a
        token array includes and a string omits. A `repetition_penalty` above 1 first lowers the logits of
        the tokens in the context, and defaults to the model's.

        A request beyond the context length raises an error, unless `sliding_window` is true: a full context
        is then cut to its last half. With `stream`, the result is an iterator over consecutive chunks of the
        continuation, or over lists with a chunk for each prompt.
        """
        options = GenerationOptions(
            validate_integer("max_new_tokens", max_new_tokens, minimum=0),
            Sampler.create_validated(temperature, top_k, top_p),
            self._compiled_functions.draw_seed()
            if seed is None
            else validate_integer("seed", seed, 0, 2**64),
            _validate_end_tokens(self.end_tokens if end_tokens is None else end_tokens),
            self._get_context_length(),
            bool(sliding_window),
            _validate_penalty(self.repetition_penalty if repetition_penalty is None else repetition_penalty),
        )
        resolve_precision(precision)
        run_step = partial(self._run_next_token_step, not options.needs_logits, precision)
        continuations = Continuations(prompt, self._create_codec(), options, run_step)
        return continuations.iter_chunks() if stream else continuations.join_chunks()

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        max_length: int | None = None,
        append_end_token: bool = True,
        batch_size: int | None = None,
        validation: Any = None,
        sample_weight: Any = None,
        **options: Any,
    ) -> History:
        """Train on the next token at each position of the texts `x`. `options` are those of `Model.fit`.

        A text is split into windows of `max_length` tokens, by default the context length. With
        `append_end_token`, each string is followed by the first of `end_tokens`. Of a row of the form
        `{"prompt": ..., "completion": ...}`, only the completion is trained. If `y` holds strings, they are
        the completions of `x`. Numbers in `y` are the targets of the tokens `x`, or -100 to ignore one.

        `batch_size` defaults to at most 32 windows and 2,048 tokens, and a pretrained model's optimizer to
        `Adam(2e-5)`, or `Adam(2e-4)` with LoRA. `validation` can be a list of texts.
        """
        examples = self._create_examples("x", Examples(x, y, sample_weight), max_length, append_end_token)
        if isinstance(validation, tuple) and len(validation) in (1, 2, 3):
            arguments = Examples(*(*validation, None, None)[:3])
            validation = self._create_examples("validation", arguments, max_length, append_end_token)
        elif holds_texts(validation, None):
            arguments = Examples(validation, None, None)
            validation = self._create_examples("validation", arguments, max_length, append_end_token)
        return super().fit(
            examples.x,
            examples.y,
            batch_size=_select_batch_size(examples) if batch_size is None else batch_size,
            validation=tuple(validation) if isinstance(validation, Examples) else validation,
            sample_weight=examples.sample_weight,
            **options,
        )

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        *,
        max_length: int | None = None,
        append_end_token: bool = True,
        sample_weight: Any = None,
        **options: Any,
    ) -> dict[str, float]:
        """Take one optimizer step on all texts, which are read as by `fit`."""
        x, y, weights = self._create_examples(
            "x", Examples(x, y, sample_weight), max_length, append_end_token
        )
        return super().train_on_batch(x, y, sample_weight=weights, **options)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        max_length: int | None = None,
        append_end_token: bool = True,
        sample_weight: Any = None,
        **options: Any,
    ) -> dict[str, float]:
        """Return the mean loss per token, in nats, and any metrics. The texts are read as by `fit`."""
        x, y, weights = self._create_examples(
            "x", Examples(x, y, sample_weight), max_length, append_end_token
        )
        return super().evaluate(x, y, sample_weight=weights, **options)

    def profile(
        self,
        x: Any,
        y: Any = None,
        *,
        max_length: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> list[KernelTime]:
        """Time the kernels of a training step on texts, which are read as by `fit`."""
        examples = self._create_examples("x", Examples(x, y, None), max_length, True)
        batch_size = _select_batch_size(examples) if batch_size is None else batch_size
        return super().profile(examples.x, examples.y, batch_size=batch_size, **options)

    def _resolve_objective(
        self, loss: Any = None, loss_weights: Any = None, metrics: Any = None
    ) -> Objective:
        """A cross-entropy without its own `ignore_label` ignores the targets of prompts."""
        if isinstance(loss, str) and loss == "cross_entropy":
            loss = CrossEntropy()
        if type(loss) is CrossEntropy and loss.ignore_label is None:
            loss = CrossEntropy(label_smoothing=loss.label_smoothing, ignore_label=IGNORED_LABEL)
        return super()._resolve_objective(loss, loss_weights, metrics)

    def _run_next_token_step(
        self, is_greedy: bool, precision: str, tokens: object, state: State | None
    ) -> tuple[Array, State]:
        return self._next_token_functions[is_greedy].run_step(tokens, state, precision)

    def _create_examples(
        self, name: str, arguments: Examples, max_length: int | None, append_end_token: bool
    ) -> Examples:
        """Convert texts to inputs and targets. Other `arguments` are returned unchanged."""
        if not holds_texts(arguments.x, arguments.y):
            if max_length is not None:
                raise ValueError(f"max_length={max_length} applies to texts, but {name} has its own targets")
            reject_unshifted_targets(name, arguments.x, arguments.y)
            return arguments
        window_length = self._get_context_length()
        if max_length is not None:
            window_length = validate_integer("max_length", max_length, limit=(window_length or 2**31) + 1)
        appended_tokens = _validate_end_tokens(self.end_tokens)[: int(bool(append_end_token))]
        builder = ExampleBuilder(self._create_codec(), window_length, appended_tokens)
        return builder.create_examples(name, *arguments)

    def _create_codec(self) -> TokenCodec:
        layers = [layer for _, layer in self._iter_layers()]
        tokenizer = next((layer for layer in layers if isinstance(layer, Tokenizer | Vocabulary)), None)
        sizes = [layer.vocabulary_size for layer in layers if isinstance(layer, Embedding)]
        return TokenCodec(tokenizer, max(sizes, default=2**31), self.start_token)

    def _get_context_length(self) -> int | None:
        lengths = [
            layer.max_length for _, layer in self._iter_layers() if isinstance(layer, PositionalEmbedding)
        ]
        return min(filter(None, [self.context_length, *lengths]), default=None)

    def _get_lora_layers(self) -> Sequence[Layer]:
        """An adapter on the output layer would store all logits, and prevent its fusion with the loss."""
        return self.network.blocks if isinstance(self.network, TransformerDecoder) else [self]


def _require_causal_blocks(network: Layer) -> None:
    for name, layer in network._iter_layers():
        if isinstance(layer, TransformerBlock) and not layer.attention.causal:
            raise ValueError(
                f"the TransformerBlock {name!r} of network has causal=False, expected causal=True: each "
                "position would attend to its own target"
            )


def _validate_penalty(value: object) -> float:
    if not 1e-6 <= (penalty := validate_float("repetition_penalty", value)) <= 1e6:
        raise ValueError(f"repetition_penalty must be in [1e-6, 1e6], got {value}")
    return penalty


def _validate_end_tokens(value: object) -> tuple[int, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(validate_integer("end_tokens", item, minimum=0) for item in items)


def _select_batch_size(examples: Examples) -> int:
    """The lengths of a data set's rows are unknown, so it gets the default of `Model.fit`."""
    if examples.y is None or not isinstance(examples.x, list | np.ndarray):
        return _MAX_BATCH_SIZE
    token_count = max(sum(map(np.size, examples.x)), 1)
    return min(max(_BATCH_TOKEN_COUNT * len(examples.x) // token_count, 1), _MAX_BATCH_SIZE)
