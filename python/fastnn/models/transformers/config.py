"""Validated access to the JSON settings of a checkpoint."""

from collections.abc import Collection, Mapping

from ...base.arguments import validate_choice, validate_float, validate_integer
from ..checkpoint import get_class_names

MAX_BLOCK_COUNT = 1000  # so that a damaged config.json is rejected before its layers are built
# The names in config.json, and those of `FeedForward`.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}


class Config:
    """A JSON object. An absent or null key takes its `default`. Errors name the key and `source`."""

    def __init__(self, values: object, source: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{source} must be a JSON object, got {values!r:.60}")
        self.values: Mapping[str, object] = values
        self.source = source

    def format_key(self, key: str) -> str:
        return f"{key} in {self.source}"

    def get_value(self, key: str, default: object = None) -> object:
        value = self.values.get(key)
        return default if value is None else value

    def get_typed_value[Item](self, key: str, expected_type: type[Item], default: Item | None = None) -> Item:
        value = self.get_value(key, default)
        if not isinstance(value, expected_type):
            raise ValueError(f"{self.format_key(key)} must be a {expected_type.__name__}, got {value!r:.60}")
        return value

    def get_boolean(self, key: str, default: bool) -> bool:
        return self.get_typed_value(key, bool, default)

    def get_section(self, key: str) -> Config:
        return Config(self.get_value(key, {}), self.format_key(key))

    def get_integer(self, key: str, default: int | None = None, minimum: int = 1, limit: int = 2**31) -> int:
        return validate_integer(self.format_key(key), self.get_value(key, default), minimum, limit)

    def get_float(self, key: str, default: float | None = None) -> float:
        """Return a finite number of at least 0."""
        return validate_float(self.format_key(key), self.get_value(key, default), 0)

    def get_dropout_rate(self, key: str, default: float) -> float:
        return validate_float(self.format_key(key), self.get_value(key, default), 0, 1)

    def get_choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        return validate_choice(self.format_key(key), self.get_value(key, default), choices)

    def get_activation(self, key: str, default: str) -> str:
        """Return the `activation` argument of `FeedForward`."""
        return _ACTIVATIONS[self.get_choice(key, _ACTIVATIONS, default)]

    def require_values(self, **supported_values: object) -> None:
        """Raise for each option that is set, and whose value is not the only implemented one."""
        for key, supported in supported_values.items():
            if (value := self.get_value(key, supported)) != supported:
                raise ValueError(
                    f"{self.source} has {key}={value!r:.200}, which is not implemented: expected "
                    f"{supported!r}"
                )

    def get_model_type(self, supported_types: Collection[str]) -> str:
        """Return `model_type`, and reject the options that no architecture implements."""
        model_type = self.get_choice("model_type", supported_types)
        # `auto_map` names code in the checkpoint that replaces the architecture.
        self.require_values(auto_map={}, quantization_config=None, pruned_heads={}, add_cross_attention=False)
        return model_type

    def get_architectures(self) -> list[str]:
        """Return the names of the Transformers classes that wrote the checkpoint."""
        return [str(name) for name in self.get_typed_value("architectures", list, [])]

    def get_labels(self, output_count: int) -> tuple[str, ...]:
        """Return a distinct name for each output, or none if `id2label` has only "LABEL_0" and so on."""
        labels = self.get_section("id2label").values
        if labels and labels.keys() != set(map(str, range(output_count))):
            raise ValueError(
                f"{self.format_key('id2label')} has the keys {list(labels)!r:.80}, expected 0 to "
                f"{output_count - 1} for a head with {output_count} outputs"
            )
        is_unnamed = all(label == f"LABEL_{index}" for index, label in labels.items())
        return () if is_unnamed else get_class_names(labels, output_count)
