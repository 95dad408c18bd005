"""What each `tokenizer_class` of the Transformers library implies, in the format of tokenizer.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .checkpoint import Checkpoint
from .config import Config

type Definition = dict[str, Any]  # a JSON object

SPECIAL_TOKEN_KEYS = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_SPACE_SYMBOL = "\u2581"  # SentencePiece's


def _create_bert_stages(config: Config, _stored: Definition) -> Definition:
    is_uncased = config.get_boolean("do_lower_case", True)
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get_boolean("tokenize_chinese_chars", True),
        "strip_accents": config.get_boolean("strip_accents", is_uncased),
        "lowercase": is_uncased,
    }
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}, "decoder": decoder}


def _create_byte_level_stages(config: Config, _stored: Definition) -> Definition:
    has_prefix_space = config.get_boolean("add_prefix_space", False)
    stage = {
        "type": "ByteLevel",
        "add_prefix_space": has_prefix_space,
        "trim_offsets": True,
        "use_regex": True,
    }
    return {"normalizer": None, "pre_tokenizer": stage, "decoder": stage}


def _create_metaspace(config: Config, scheme: str, *, split: bool) -> Definition:
    scheme = scheme if config.get_boolean("add_prefix_space", True) else "never"
    return {"type": "Metaspace", "replacement": _SPACE_SYMBOL, "prepend_scheme": scheme, "split": split}


def _create_xlm_roberta_stages(config: Config, _stored: Definition) -> Definition:
    stage = _create_metaspace(config, "always", split=True)
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, stage]}
    return {"pre_tokenizer": pre_tokenizer, "decoder": stage}


def _create_llama_stages(config: Config, stored: Definition) -> Definition:
    if "ByteLevel" in str([stored.get("pre_tokenizer"), stored.get("decoder")]):
        return {}  # Llama 3 checkpoints also name this class
    stage = _create_metaspace(
        config, "always" if config.get_boolean("legacy", False) else "first", split=False
    )
    decoders: list[Definition] = [
        {"type": "Replace", "pattern": {"String": _SPACE_SYMBOL}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if stage["prepend_scheme"] != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"normalizer": None, "pre_tokenizer": stage, "decoder": {"type": "Sequence", "decoders": decoders}}


def _read_word_pieces(checkpoint: Checkpoint, unknown_token: str) -> Definition:
    tokens = checkpoint.require_file("vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    return {
        "type": "WordPiece",
        "vocab": {token: index for index, token in enumerate(tokens)},
        "unk_token": unknown_token,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }


def _read_byte_pairs(checkpoint: Checkpoint, _unknown_token: str) -> Definition:
    vocabulary = checkpoint.read_config("vocab.json", is_required=True).values
    lines = checkpoint.require_file("merges.txt").read_text("utf-8").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    return {"type": "BPE", "vocab": vocabulary, "merges": merges}


@dataclass(frozen=True)
class TokenizerClass:
    defaults: Mapping[str, object]  # of tokenizer_config.json
    # Given the settings and the stored definition, returns the stages that replace the stored ones.
    create_stages: Callable[[Config, Definition], Definition] = lambda _config, _stored: {}
    # Given the unknown token, reads the vocabulary of a checkpoint that has no tokenizer.json.
    read_model: Callable[[Checkpoint, str], Definition] | None = None
    # The parts of the first text, those of the second, and the token type of the latter.
    template: tuple[str, str, int] | None = None


_BERT = TokenizerClass(
    {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
    | {"model_input_names": ["token_type_ids"]},
    _create_bert_stages,
    _read_word_pieces,
    ("cls_token A sep_token", "B sep_token", 1),
)
_ROBERTA_TOKENS = dict(
    zip(SPECIAL_TOKEN_KEYS, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True)
)
_ROBERTA_TEMPLATE = "cls_token A sep_token", "sep_token B sep_token", 0
_CLASSES = {
    **dict.fromkeys(("PreTrainedTokenizer", "TokenizersBackend"), TokenizerClass({})),
    **dict.fromkeys(("BertTokenizer", "DistilBertTokenizer"), _BERT),
    "GPT2Tokenizer": TokenizerClass(
        dict.fromkeys(SPECIAL_TOKEN_KEYS[:3], "<|endoftext|>"), _create_byte_level_stages, _read_byte_pairs
    ),
    "LlamaTokenizer": TokenizerClass(
        {key: _ROBERTA_TOKENS[key] for key in SPECIAL_TOKEN_KEYS[:3]}, _create_llama_stages
    ),
    "RobertaTokenizer": TokenizerClass(
        _ROBERTA_TOKENS, _create_byte_level_stages, _read_byte_pairs, _ROBERTA_TEMPLATE
    ),
    "XLMRobertaTokenizer": TokenizerClass(
        _ROBERTA_TOKENS, _create_xlm_roberta_stages, None, _ROBERTA_TEMPLATE
    ),
}
_CLASS_NAMES_BY_MODEL_TYPE = {
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "gpt2": "GPT2Tokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def find_tokenizer_class(checkpoint: Checkpoint, config: Config) -> TokenizerClass:
    """Return the class that tokenizer_config.json or config.json names, or else the architecture's."""
    default = _CLASS_NAMES_BY_MODEL_TYPE.get(
        str(checkpoint.config.get_value("model_type")), "TokenizersBackend"
    )
    name = str(config.get_value("tokenizer_class", checkpoint.config.get_value("tokenizer_class", default)))
    if name.removesuffix("Fast") not in _CLASSES:
        raise ValueError(
            f"{checkpoint.name} has tokenizer_class={name!r}, which is not implemented: expected one of "
            f"{list(_CLASSES)}"
        )
    return _CLASSES[name.removesuffix("Fast")]
