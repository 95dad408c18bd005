"""Builds the JSON definition of a checkpoint's tokenizer, to the same effect as the Transformers library.

For most classes, only the vocabulary comes from tokenizer.json, vocab.txt, or vocab.json and merges.txt. The
class and tokenizer_config.json determine the other stages. For a generic class, tokenizer.json has them all.
"""

import json
from typing import Any

from .checkpoint import Checkpoint
from .config import Config
from .tokenizer import Tokenizer
from .tokenizer_classes import SPECIAL_TOKEN_KEYS, Definition, TokenizerClass, find_tokenizer_class

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(
    checkpoint: Checkpoint,
    *,
    max_length: int | None = None,
    prompt: str = "",
    lowercase: bool = False,
    token_types: bool = False,
) -> Tokenizer:
    """Return the tokenizer of `checkpoint`. `lowercase` adds a normalizer.

    The other options are those of `Tokenizer`, but `token_types` applies only if the tokenizer returns them.
    """
    config = checkpoint.read_config("tokenizer_config.json")
    config.require_values(auto_map={})
    tokenizer_class = find_tokenizer_class(checkpoint, config)
    has_token_list = "added_tokens_decoder" in config.values
    legacy_tokens = {} if has_token_list else checkpoint.read_config("special_tokens_map.json").values
    config = Config({**tokenizer_class.defaults, **config.values, **legacy_tokens}, config.source)
    input_names = config.get_typed_value("model_input_names", list, [])
    try:
        definition = _create_definition(checkpoint, config, tokenizer_class)
        truncation_side = (definition.pop("truncation", None) or {}).get("direction", "right").lower()
        if lowercase:
            normalizers = [{"type": "Lowercase"}, *filter(None, [definition.get("normalizer")])]
            definition["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"the tokenizer files of {checkpoint.name} are invalid: {error!r}") from error
    tokenizer = Tokenizer(
        json.dumps(definition, ensure_ascii=False, separators=(",", ":")),
        max_length=max_length,
        truncation_side=config.get_choice("truncation_side", ("left", "right"), truncation_side),
        prompt=prompt,
        token_types=token_types and "token_type_ids" in input_names,
        split_special_tokens=config.get_boolean("split_special_tokens", False),
    )
    del definition  # as large as the compiled tokenizer
    tokenizer._get_backend()  # validates the definition
    return tokenizer


def _create_definition(checkpoint: Checkpoint, config: Config, tokenizer_class: TokenizerClass) -> Definition:
    template = tokenizer_class.template
    if tokenizer_class.read_model is None or checkpoint.find_file("tokenizer.json"):
        definition: Definition = dict(checkpoint.read_config("tokenizer.json", is_required=True).values)
    else:
        model = tokenizer_class.read_model(checkpoint, _get_content(config.get_value("unk_token")))
        definition = {"version": "1.0", "model": model}
        prefix = "bos_token " * config.get_boolean("add_bos_token", False)
        suffix = " eos_token" * config.get_boolean("add_eos_token", False)
        template = template or (f"{prefix}A{suffix}", f"{prefix}B{suffix}", 1)
    definition |= tokenizer_class.create_stages(config, definition)
    definition["added_tokens"] = added_tokens = _collect_added_tokens(checkpoint, config, definition)
    if template is not None:
        indices = {token["content"]: token["id"] for token in added_tokens}
        definition["post_processor"] = _create_post_processor(config, indices, *template)
    return definition


def _get_content(token: object) -> str:
    """Return the text of a token in tokenizer_config.json, which is a string or an object with flags."""
    return str(token["content"] if isinstance(token, dict) else token)


def _create_post_processor(
    config: Config, indices: dict[str, int], first: str, second: str, second_type: int
) -> Definition:
    """`first` and `second` list the parts of each text: "A", "B" and keys of special tokens."""
    contents = {
        key: _get_content(config.get_value(key)) for key in SPECIAL_TOKEN_KEYS if key in first + second
    }

    def describe_parts(parts: str, type_id: int) -> list[Definition]:
        return [
            {
                "SpecialToken" if part in contents else "Sequence": {
                    "id": contents.get(part, part),
                    "type_id": type_id,
                }
            }
            for part in parts.split()
        ]

    return {
        "type": "TemplateProcessing",
        "single": describe_parts(first, 0),
        "pair": describe_parts(first, 0) + describe_parts(second, second_type),
        "special_tokens": {
            content: {"id": content, "ids": [indices[content]], "tokens": [content]}
            for content in contents.values()
        },
    }


def _collect_added_tokens(checkpoint: Checkpoint, config: Config, definition: Definition) -> list[Definition]:
    """Return the tokens that are matched before a text is split, in the order of their indices."""
    special_tokens = [config.get_value(key) for key in SPECIAL_TOKEN_KEYS if config.get_value(key)]
    extra_tokens: Any = config.get_value("extra_special_tokens") or config.get_value(
        "additional_special_tokens", []
    )
    special_tokens += extra_tokens.values() if isinstance(extra_tokens, dict) else extra_tokens
    special_contents = set(map(_get_content, special_tokens))
    listed_tokens: dict[int, Any] = {token["id"]: token for token in definition.get("added_tokens", ())}
    if "added_tokens_decoder" in config.values:
        section = config.get_section("added_tokens_decoder")
        listed_tokens |= {int(index): token for index, token in section.values.items()}
    else:
        indices = checkpoint.read_config("added_tokens.json")
        for content in indices.values:
            listed_tokens.setdefault(indices.get_integer(content, minimum=0), content)
    tokens = {_get_content(token): token for _, token in sorted(listed_tokens.items())}
    for token in special_tokens:
        tokens.setdefault(_get_content(token), token)
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # of a Unigram model, with scores
        vocabulary = {content: index for index, (content, _) in enumerate(vocabulary)}
    new_contents = [content for content in tokens if content not in vocabulary]
    new_indices = {content: index for index, content in enumerate(new_contents, len(vocabulary))}
    entries = []
    for content, token in tokens.items():
        flags = {"special": content in special_contents, "normalized": content not in special_contents}
        flags |= token if isinstance(token, dict) else {}
        entry = {"id": new_indices.get(content, vocabulary.get(content)), "content": content}
        entries.append(entry | {key: bool(flags.get(key)) for key in _ADDED_TOKEN_FLAGS})
    return sorted(entries, key=lambda entry: entry["id"])
