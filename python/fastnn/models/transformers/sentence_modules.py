"""Reads the modules that a sentence-transformers checkpoint lists in modules.json."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ...layers.activations import GELU, ReLU, Sigmoid, SiLU, Tanh
from ...layers.base import Layer
from ...layers.dense import Dense
from .checkpoint import Checkpoint
from .config import Config
from .text_model import POOLING_MODES, validate_pooling

_POOLING_FLAGS = dict(
    zip(
        (
            "cls_token",
            "max_tokens",
            "mean_tokens",
            "mean_sqrt_len_tokens",
            "weightedmean_tokens",
            "lasttoken",
        ),
        POOLING_MODES,
        strict=True,
    )
)
_ACTIVATIONS: dict[str, type[Layer] | None] = {
    "torch.nn.modules.linear.Identity": None,
    **{f"torch.nn.modules.activation.{cls.__name__}": cls for cls in (GELU, ReLU, Sigmoid, SiLU, Tanh)},
}
# Earlier releases named the file by the architecture.
_TRANSFORMER_FILENAMES = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")
]
_ARGUMENT_KEYS = [
    f"{owner}_{suffix}"
    for owner in ("model", "config", "tokenizer", "processor", "processing")
    for suffix in ("args", "kwargs")
]


@dataclass
class SentenceModules:
    """The defaults apply to a checkpoint without modules.json."""

    max_length: int | None = None
    lowercase: bool = False
    prompt: str = ""
    pooling: tuple[str, ...] = ("mean",)
    projection: list[Layer] = field(default_factory=list)
    dense_layers: dict[str, Dense] = field(default_factory=dict)  # of `projection`, by subdirectory
    normalize: bool = False


def read_sentence_modules(checkpoint: Checkpoint) -> SentenceModules:
    modules = SentenceModules()
    if checkpoint.find_file("modules.json") is None:
        return modules
    directories = _read_module_list(checkpoint)
    _read_transformer(checkpoint, modules)
    settings = checkpoint.read_config("config_sentence_transformers.json")
    settings.require_values(model_type="SentenceTransformer", truncate_dim=None)
    prompts = settings.get_section("prompts")
    if prompt_name := settings.get_typed_value("default_prompt_name", str, ""):
        modules.prompt = prompts.get_typed_value(prompt_name, str)
    for class_name, directory in directories[1:]:
        filename = str(PurePosixPath(directory, "config.json"))
        config = checkpoint.read_config(filename, is_required=class_name != "Normalize")
        config.require_values(module_input_name="sentence_embedding", module_output_name="sentence_embedding")
        if class_name == "Pooling":
            modules.pooling = _get_pooling(config)
            if any(prompts.values.values()):
                config.require_values(include_prompt=True)
        elif class_name == "Dense":
            _add_dense(config, directory, modules)
        else:
            modules.normalize = True
    return modules


def _read_module_list(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Return the class name and the subdirectory of each module."""
    source, items = f"{checkpoint.name}/modules.json", checkpoint.read_json("modules.json")
    if not isinstance(items, list):
        raise ValueError(f"{source} must be a list of modules, got {items!r:.60}")
    entries = [Config(item, f"a module of {source}") for item in items]
    names = [
        re.sub(r"^sentence_transformers\.(\w+\.)*", "", entry.get_typed_value("type", str))
        for entry in entries
    ]
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(names)):
        raise ValueError(
            f"{source} has the modules {names}, which are not implemented: expected Transformer, Pooling, "
            "any number of Dense, and an optional Normalize"
        )
    entries[0].require_values(path="")
    return [(name, entry.get_typed_value("path", str)) for name, entry in zip(names, entries, strict=True)]


def _read_transformer(checkpoint: Checkpoint, modules: SentenceModules) -> None:
    config = checkpoint.read_config(
        next(filter(checkpoint.find_file, _TRANSFORMER_FILENAMES), _TRANSFORMER_FILENAMES[0])
    )
    config.require_values(
        transformer_task="feature-extraction",
        modality_config={"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        module_output_name="token_embeddings",
        **dict.fromkeys(("tokenizer_name_or_path", "query_length", "document_length", "query_expansion")),
        **{key: {} for key in _ARGUMENT_KEYS},
    )
    if config.get_value("max_seq_length") is not None:
        modules.max_length = config.get_integer("max_seq_length")
    modules.lowercase = config.get_boolean("do_lower_case", False)


def _get_pooling(config: Config) -> tuple[str, ...]:
    flagged_modes = [
        mode for flag, mode in _POOLING_FLAGS.items() if config.get_boolean(f"pooling_mode_{flag}", False)
    ]
    modes = config.get_value("pooling_mode", flagged_modes or "mean")
    return validate_pooling(config.format_key("pooling_mode"), modes)


def _add_dense(config: Config, directory: str, modules: SentenceModules) -> None:
    config.require_values(use_residual=False)
    name = config.get_choice("activation_function", _ACTIVATIONS, "torch.nn.modules.activation.Tanh")
    layer = Dense(config.get_integer("out_features"), bias=config.get_boolean("bias", True))
    modules.dense_layers[directory] = layer
    modules.projection += [layer] if (activation := _ACTIVATIONS[name]) is None else [layer, activation()]
