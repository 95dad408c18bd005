"""The transformer jobs in fastnn, through its public API."""

from typing import Any

import numpy as np

import fastnn as nn
import transformer_tasks as tasks
from frameworks import LEARNING_RATE, TrainFunction
from transformer_tasks import GPT_VOCABULARY_SIZE, GPT_WIDTH, JobFunctions, TransformerTask, repeat_epochs
from worker import FrameworkConfig


def _bind_data(model: nn.Model, x: object, y: np.ndarray, **options: object) -> TrainFunction:
    return lambda epoch_count: model.fit(x, y, epochs=epoch_count, verbose=False, **options)["loss"][-1]


def prepare_finetune(task: TransformerTask, config: FrameworkConfig) -> JobFunctions:
    model = nn.models.TextClassifier.from_pretrained(tasks.ENCODER_NAME, classes=2, pooling=task.pooling)
    model.head.weight.assign(tasks.create_head_weight())
    sentences, labels = task.load_tokens()
    options = {
        "optimizer": nn.AdamW(tasks.FINE_TUNING_RATE, weight_decay=tasks.WEIGHT_DECAY),
        "batch_size": task.batch_size,
        "precision": config.precision,
    }
    train_on_batch = _bind_data(model, sentences[: task.batch_size], labels[: task.batch_size], **options)
    rates = [
        (layer, name, rate)
        for layer in (model, *model.named_members().values())
        for name in ("dropout", "attention_output_dropout", "rate")
        if isinstance(rate := getattr(layer, name, None), float)
    ]

    def train_without_dropout(epoch_count: int) -> float:
        for layer, name, _ in rates:
            setattr(layer, name, 0.0)
        loss = train_on_batch(epoch_count)
        for layer, name, rate in rates:
            setattr(layer, name, rate)
        return loss

    return train_without_dropout, _bind_data(model, sentences, labels, **options)


def prepare_embed(task: TransformerTask, config: FrameworkConfig) -> JobFunctions:
    model, sentences = nn.models.TextEncoder.from_pretrained(tasks.ENCODER_NAME), task.load_tokens()[0]
    calls = [[sentence] for sentence in sentences] if task.batch_size == 1 else [sentences]

    def embed_sentences() -> float:
        vectors = [model.predict(x, precision=config.precision) for x in calls]
        return float(np.abs(np.concatenate(vectors)).mean())

    return (repeat_epochs(embed_sentences),) * 2


def prepare_generate(task: TransformerTask, config: FrameworkConfig) -> JobFunctions:
    model, prompt = nn.models.LanguageModel.from_pretrained(tasks.LANGUAGE_MODEL_NAME), tasks.create_prompt()
    options = {"max_new_tokens": task.item_count, "temperature": 0, "precision": config.precision}
    return (repeat_epochs(lambda: float(model.generate(prompt, **options).sum())),) * 2


class GPT(nn.Model):
    def __init__(self, context_length: int) -> None:
        self.tokens = nn.Embedding(GPT_VOCABULARY_SIZE, GPT_WIDTH)
        self.positions = nn.PositionalEmbedding(context_length)
        self.blocks = [
            nn.TransformerBlock(tasks.GPT_HEAD_COUNT, 4 * GPT_WIDTH, causal=True)
            for _ in range(tasks.GPT_BLOCK_COUNT)
        ]
        self.norm, self.head = nn.LayerNorm(), nn.Dense(GPT_VOCABULARY_SIZE)

    def forward(self, tokens: Any) -> Any:
        x = self.positions(self.tokens(tokens))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def prepare_gpt(task: TransformerTask, config: FrameworkConfig) -> JobFunctions:
    model, (x, y) = GPT(task.context_length), task.generate_windows()
    model.predict(x[:1])
    weights = tasks.create_gpt_weights(task.context_length)
    model.load_state_dict(model.state_dict() | {f"{name}.weight": array for name, array in weights.items()})
    options = {
        "loss": "cross_entropy",
        "optimizer": nn.AdamW(LEARNING_RATE, weight_decay=tasks.WEIGHT_DECAY),
        "batch_size": task.batch_size,
        "precision": config.precision,
    }
    first_batch = x[: task.batch_size], y[: task.batch_size]
    return _bind_data(model, *first_batch, **options), _bind_data(model, x, y, **options)
