"""The settings of a checkpoint that affect generation."""

from typing import NamedTuple

from ...base.arguments import validate_integer
from .checkpoint import Checkpoint

# Options that change the logits even in greedy decoding, with the value that disables each.
_UNSUPPORTED_OPTIONS: dict[str, object] = {
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "suppress_tokens")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}


class GenerationConfig(NamedTuple):
    """Arguments of `LanguageModel`."""

    start_token: int | None
    end_tokens: list[int]
    repetition_penalty: float


def read_generation_config(checkpoint: Checkpoint, vocabulary_size: int) -> GenerationConfig:
    """Read generation_config.json, or config.json if there is none."""
    config = checkpoint.read_config("generation_config.json")
    config = config if config.values else checkpoint.config
    config.require_values(**_UNSUPPORTED_OPTIONS)

    def read_tokens(key: str) -> list[int]:
        value = config.get_value(key, [])
        tokens = [
            validate_integer(config.format_key(key), item, -1)
            for item in (value if isinstance(value, list) else [value])
        ]
        return [token for token in tokens if 0 <= token < vocabulary_size]

    return GenerationConfig(
        next(iter(read_tokens("bos_token_id")), None),
        read_tokens("eos_token_id"),
        config.get_float("repetition_penalty", 1.0),
    )
