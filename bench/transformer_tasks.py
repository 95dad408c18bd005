"""The jobs that bench/transformer.py times, and the data and weights that all frameworks share."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from frameworks import TrainFunction
from worker import FrameworkConfig, PreparedTask

ENCODER_NAME = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_ENCODER_NAME = "Xenova/all-MiniLM-L6-v2"
LANGUAGE_MODEL_NAME = "distilbert/distilgpt2"
ENCODER_WIDTH = 384
BATCH_SIZE = 32
FINE_TUNING_RATE, WEIGHT_DECAY = 5e-5, 0.01
PROMPT_LENGTH, NEW_TOKEN_COUNT = 16, 64
GPT_BLOCK_COUNT, GPT_WIDTH, GPT_HEAD_COUNT, GPT_VOCABULARY_SIZE = 4, 128, 4, 65

_DISTRIBUTIONS = {"pytorch": "torch"}
_MODULES = {"onnxruntime": "runtime", "openvino": "runtime"}

# A function whose result all frameworks must agree on, and the function to time.
type JobFunctions = tuple[TrainFunction, TrainFunction]


@dataclass(frozen=True)
class TransformerTask:
    """`job` selects `prepare_<job>` in each framework's module. An epoch processes `item_count` items."""

    name: str
    job: str
    item_count: int
    unit: str
    data_directory: Path
    batch_size: int = BATCH_SIZE
    context_length: int = 0
    pooling: str = "mean"  # or "cls": the first token, through BERT's pooler

    def prepare_functions(self, config: FrameworkConfig) -> PreparedTask:
        module_name = _MODULES.get(config.framework, config.framework)
        module = importlib.import_module(f"frameworks.{module_name}_transformers")
        functions = getattr(module, f"prepare_{self.job}")(self, config)
        return version(_DISTRIBUTIONS.get(config.framework, config.framework)), self.item_count, *functions

    def load_sentences(self) -> tuple[list[str], np.ndarray]:
        """Return `item_count` random sentences of the movie review data, and their labels."""
        rows = [
            (line, label)
            for label, suffix in enumerate(("neg", "pos"))
            for line in (self.data_directory / f"rt-polarity.{suffix}").read_text("latin-1").split("\n")[:-1]
        ]
        selected = [
            rows[index] for index in np.random.default_rng(0).permutation(len(rows))[: self.item_count]
        ]
        return [text for text, _ in selected], np.array([label for _, label in selected])

    def load_tokens(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the result of `load_sentences` in the encoder's tokens."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_pretrained(ENCODER_NAME)
        tokenizer.no_padding()
        texts, labels = self.load_sentences()
        return [np.array(tokenizer.encode(text).ids) for text in texts], labels

    def generate_windows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `item_count` random tokens in rows of `context_length`, and each token's successor."""
        shape = self.item_count // self.context_length, self.context_length + 1
        tokens = np.random.default_rng(0).integers(GPT_VOCABULARY_SIZE, size=shape)
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def create_prompt() -> np.ndarray:
    from tokenizers import Tokenizer

    text = "The history of the city begins with a small settlement on the northern bank of the river, where"
    return np.array(Tokenizer.from_pretrained(LANGUAGE_MODEL_NAME).encode(text).ids[:PROMPT_LENGTH])


def pad_tokens(sentences: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens of `sentences` padded to the longest, and their attention mask."""
    lengths = np.array(list(map(len, sentences)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(sentences)
    return tokens, mask.astype(np.int64)


def create_sorted_batches(
    sentences: list[np.ndarray], batch_size: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return padded batches. Sorting by length minimizes the padding, and single sentences need none."""
    ordered = sentences if batch_size == 1 else sorted(sentences, key=len)
    return [pad_tokens(ordered[start : start + batch_size]) for start in range(0, len(ordered), batch_size)]


def create_head_weight() -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.2, (ENCODER_WIDTH, 2)).astype(np.float32)


def create_gpt_weights(context_length: int) -> dict[str, np.ndarray]:
    """Return the matrices of the GPT, as (inputs, outputs). Biases start at 0, and norm weights at 1."""
    block_shapes = {
        **{f"attention.{name}": (GPT_WIDTH, GPT_WIDTH) for name in ("query", "key", "value", "output")},
        "feed_forward.hidden": (GPT_WIDTH, 4 * GPT_WIDTH),
        "feed_forward.output": (4 * GPT_WIDTH, GPT_WIDTH),
    }
    shapes = {
        "tokens": (GPT_VOCABULARY_SIZE, GPT_WIDTH),
        "positions": (context_length, GPT_WIDTH),
        **{
            f"blocks.{index}.{name}": shape
            for index in range(GPT_BLOCK_COUNT)
            for name, shape in block_shapes.items()
        },
        "head": (GPT_WIDTH, GPT_VOCABULARY_SIZE),
    }
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}


def repeat_epochs(run_epoch: Callable[[], float]) -> TrainFunction:
    return lambda epoch_count: [run_epoch() for _ in range(epoch_count)][-1]
