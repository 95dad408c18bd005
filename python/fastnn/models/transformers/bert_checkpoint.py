"""The settings and tensor names of BERT, DistilBERT, RoBERTa and XLM-RoBERTa checkpoints."""

from collections.abc import Mapping

from ...base.arguments import validate_float
from ...layers.base import Layer
from .bert import Bert, BertBlock, BertEmbedding
from .checkpoint import Checkpoint
from .config import MAX_BLOCK_COUNT, Config
from .tokenizer import Tokenizer
from .tokenizer_files import read_tokenizer
from .weights import TensorTarget, Weights, create_targets

# By model type, the family of the architecture, which is also the prefix of its tensor names.
_FAMILIES = {"bert": "bert", "distilbert": "distilbert", "roberta": "roberta", "xlm-roberta": "roberta"}
# The name of each sublayer of a block, in BERT and RoBERTa and in DistilBERT.
_BLOCK_NAMES = {
    "attention.query": ("attention.self.query", "attention.q_lin"),
    "attention.key": ("attention.self.key", "attention.k_lin"),
    "attention.value": ("attention.self.value", "attention.v_lin"),
    "attention.output": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "feed_forward.hidden": ("intermediate.dense", "ffn.lin1"),
    "feed_forward.output": ("output.dense", "ffn.lin2"),
    "feed_forward_norm": ("output.LayerNorm", "output_layer_norm"),
}
_UNUSED_PATTERN = r"embeddings\.(position_ids|token_type_ids)|pooler\.dense\.(weight|bias)"
_HEAD_PATTERN = r"(cls|lm_head|vocab_(transform|layer_norm|projector)|qa_outputs|(pre_)?classifier)\..+"


class BertCheckpoint:
    """Creates the `body` of `checkpoint`. `load_parameters` sets its weights once it is built."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, config = checkpoint, checkpoint.config
        self.family = _FAMILIES[config.get_model_type(_FAMILIES)]
        config.require_values(is_decoder=False, is_causal=False, position_embedding_type="absolute")
        self.body = (
            _create_distilbert(config) if self.family == "distilbert" else _create_bert(config, self.family)
        )
        self.weights = Weights(checkpoint, f"{self.family}.")

    def read_tokenizer(
        self, max_length: int | None = None, prompt: str = "", lowercase: bool = False
    ) -> Tokenizer:
        """`max_length` defaults to the tokenizer's `model_max_length`. Both are limited by the positions."""
        embedding, config = self.body.embedding, self._checkpoint.read_config("tokenizer_config.json")
        if max_length is None:
            value = config.get_value("model_max_length", config.get_value("max_len", embedding.max_length))
            max_length = int(validate_float(config.format_key("model_max_length"), value, 1))
        return read_tokenizer(
            self._checkpoint,
            max_length=min(max_length, embedding.max_length),
            prompt=prompt,
            lowercase=lowercase,
            token_types=embedding.type_count > 1,
        )

    def load_parameters(self, head_layers: Mapping[str, Layer], *, ignores_heads: bool) -> None:
        """Load the body, and `head_layers` by their module names. `ignores_heads` allows unused heads."""
        embedding, is_distilled = self.body.embedding, self.family == "distilbert"
        layers: dict[str, Layer] = {"embeddings.LayerNorm": embedding.norm}
        for index, block in enumerate(self.body.blocks):
            prefix = f"{'transformer' if is_distilled else 'encoder'}.layer.{index}"
            sublayers = dict(block._iter_layers())
            layers |= {
                f"{prefix}.{names[is_distilled]}": sublayers[key] for key, names in _BLOCK_NAMES.items()
            }
        targets = create_targets({**layers, **head_layers})
        targets["embeddings.word_embeddings.weight"] = TensorTarget([embedding.tokens])
        targets["embeddings.position_embeddings.weight"] = TensorTarget([embedding.positions])
        if embedding.type_count:
            targets["embeddings.token_type_embeddings.weight"] = TensorTarget([embedding.types])
        self.weights.load_parameters(targets, _UNUSED_PATTERN + f"|{_HEAD_PATTERN}" * ignores_heads)


def _get_sizes(config: Config, size_key: str, head_count_key: str) -> tuple[int, int]:
    size, head_count = config.get_integer(size_key, 768), config.get_integer(head_count_key, 12)
    if size % head_count:
        raise ValueError(
            f"{config.format_key(head_count_key)} must divide {size_key}={size}, got {head_count}"
        )
    return size, head_count


def _create_bert(config: Config, family: str) -> Bert:
    size, head_count = _get_sizes(config, "hidden_size", "num_attention_heads")
    epsilon, dropout = (
        config.get_float("layer_norm_eps", 1e-12),
        config.get_dropout_rate("hidden_dropout_prob", 0.1),
    )
    embedding = BertEmbedding(
        config.get_integer("vocab_size"),
        size,
        config.get_integer("max_position_embeddings", 512),
        type_count=config.get_integer("type_vocab_size", 2),
        padding_token=config.get_integer("pad_token_id", 1, minimum=0) if family == "roberta" else None,
        epsilon=epsilon,
        dropout=dropout,
    )
    blocks = [
        BertBlock(
            head_count,
            config.get_integer("intermediate_size", 3072),
            activation=config.get_activation("hidden_act", "gelu"),
            epsilon=epsilon,
            dropout=dropout,
            attention_dropout=config.get_dropout_rate("attention_probs_dropout_prob", 0.1),
            attention_output_dropout=dropout,
        )
        for _ in range(config.get_integer("num_hidden_layers", 12, limit=MAX_BLOCK_COUNT))
    ]
    return Bert(embedding, *blocks)


def _create_distilbert(config: Config) -> Bert:
    """With `sinusoidal_pos_embds` too, the checkpoint stores the position vectors."""
    size, head_count = _get_sizes(config, "dim", "n_heads")
    dropout = config.get_dropout_rate("dropout", 0.1)
    embedding = BertEmbedding(
        config.get_integer("vocab_size"),
        size,
        config.get_integer("max_position_embeddings", 512),
        dropout=dropout,
    )
    blocks = [
        BertBlock(
            head_count,
            config.get_integer("hidden_dim", 3072),
            activation=config.get_activation("activation", "gelu"),
            dropout=dropout,
            attention_dropout=config.get_dropout_rate("attention_dropout", 0.1),
        )
        for _ in range(config.get_integer("n_layers", 6, limit=MAX_BLOCK_COUNT))
    ]
    return Bert(embedding, *blocks)
