"""The transformer jobs in PyTorch, eager or compiled, with fused attention and fused AdamW."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import transformer_tasks as tasks
from frameworks import LEARNING_RATE, TrainFunction
from transformer_tasks import GPT_HEAD_COUNT, GPT_WIDTH, JobFunctions, TransformerTask, repeat_epochs
from worker import FrameworkConfig

torch.set_flush_denormal(True)  # before any thread starts, since threads inherit it

type Batch = tuple[Tensor, ...]


def _apply_config[Function: Callable](
    function: Function, config: FrameworkConfig, is_dynamic: bool
) -> Function:
    if config.precision == "bfloat16":
        function = torch.autocast("cpu", torch.bfloat16)(function)
    return torch.compile(function, dynamic=is_dynamic) if config.variant == "compile" else function


def _bind_batches(
    compute_loss: Callable[..., Tensor], optimizer: torch.optim.Optimizer, batches: list[Batch]
) -> TrainFunction:
    def train_epoch() -> float:
        for batch in batches:
            loss = compute_loss(*batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return repeat_epochs(train_epoch)


class Encoder(nn.Module):
    def __init__(self, pooling: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.body = AutoModel.from_pretrained(tasks.ENCODER_NAME, add_pooling_layer=pooling == "cls")

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        outputs = self.body(tokens, mask)
        if self.body.pooler is not None:
            return outputs.pooler_output
        return (outputs.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def prepare_finetune(task: TransformerTask, config: FrameworkConfig) -> JobFunctions:
    encoder, head = Encoder(task.pooling), nn.Linear(tasks.ENCODER_WIDTH, 2)
    head.load_state_dict({"weight": torch.from_numpy(tasks.create_head_weight().T), "bias": torch.zeros(2)})
    optimizer = torch.optim.AdamW(
        [*encoder.parameters(), *head.parameters()],
        tasks.FINE_TUNING_RATE,
        weight_decay=tasks.WEIGHT_DECAY,
        fused=True,
    )
    sentences, labels = task.load_tokens()
    slices = [slice(start, start + task.batch_size) for start in range(0, len(labels), task.batch_size)]
    batches = [
        tuple(map(torch.from_numpy, (*tasks.pad_tokens(sentences[rows]), labels[rows]))) for rows in slices
    ]

    def compute_loss(tokens: Tensor, mask: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(
            head(functional.dropout(encoder(tokens, mask), 0.1, encoder.training)), targets
        )

    def train_without_dropout(epoch_count: int) -> float:
        encoder.eval()
        loss = _bind_batches(compute_loss, optimizer, batches[:1])(epoch_count)
        encoder.train()
        return loss

    compiled = _apply_config(compute_loss, config, is_dynamic=True)
    for batch in batches[:2]:  # compiles before any timeout applies, and leaves the weights unchanged
        compiled(*batch).backward()
        optimizer.zero_grad()
    return train_without_dropout, _bind_batches(compiled, optimizer, batches)


def prepare_embed(task: TransformerTask, config: FrameworkConfig) -> JobFunctions:
    encode = _apply_config(Encoder(task.pooling).eval(), config, is_dynamic=True)
    batches = tasks.create_sorted_batches(task.load_tokens()[0], task.batch_size)

    @torch.inference_mode()
    def embed_sentences() -> float:
        vectors = [functional.normalize(encode(*map(torch.from_numpy, batch))) for batch in batches]
        return torch.cat(vectors).abs().mean().item()

    return (repeat_epochs(embed_sentences),) * 2


def prepare_generate(task: TransformerTask, config: FrameworkConfig) -> JobFunctions:
    """The variant "loop" calls the model directly, without the overhead of `generate`."""
    from transformers import AutoModelForCausalLM

    dtype = getattr(torch, config.precision)
    model = AutoModelForCausalLM.from_pretrained(tasks.LANGUAGE_MODEL_NAME, dtype=dtype).eval()
    prompt = torch.from_numpy(tasks.create_prompt())[None]

    @torch.inference_mode()
    def generate_tokens() -> float:
        if config.variant == "generate":
            tokens = model.generate(prompt, max_new_tokens=task.item_count, do_sample=False)
            return float(tokens[0, prompt.shape[1] :].sum())
        tokens, cache, total = prompt, None, 0
        for _ in range(task.item_count):
            outputs = model(tokens, cache=cache, logits_to_keep=1)
            tokens, cache = outputs.logits.argmax(-1), outputs.cache
            total += int(tokens)
        return float(total)

    return (repeat_epochs(generate_tokens),) * 2


def _create_linear(weight: np.ndarray) -> nn.Linear:
    linear = nn.Linear(*weight.shape)
    linear.load_state_dict({"weight": torch.from_numpy(weight.T), "bias": torch.zeros(weight.shape[1])})
    return linear


class Block(nn.Module):
    def __init__(self, weights: dict[str, np.ndarray], prefix: str) -> None:
        super().__init__()
        projections = [weights[f"{prefix}.attention.{name}"] for name in ("query", "key", "value")]
        self.projection = nn.Sequential(nn.LayerNorm(GPT_WIDTH), _create_linear(np.hstack(projections)))
        self.output = _create_linear(weights[f"{prefix}.attention.output"])
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(GPT_WIDTH),
            _create_linear(weights[f"{prefix}.feed_forward.hidden"]),
            nn.GELU(),
            _create_linear(weights[f"{prefix}.feed_forward.output"]),
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.projection(x).unflatten(-1, (3, GPT_HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def prepare_gpt(task: TransformerTask, config: FrameworkConfig) -> JobFunctions:
    weights = tasks.create_gpt_weights(task.context_length)
    table, positions = (nn.Parameter(torch.from_numpy(weights[name])) for name in ("tokens", "positions"))
    body = nn.Sequential(
        *(Block(weights, f"blocks.{index}") for index in range(tasks.GPT_BLOCK_COUNT)),
        nn.LayerNorm(GPT_WIDTH),
        _create_linear(weights["head"]),
    )
    optimizer = torch.optim.AdamW(
        [table, positions, *body.parameters()], LEARNING_RATE, weight_decay=tasks.WEIGHT_DECAY, fused=True
    )

    def compute_loss(tokens: Tensor, targets: Tensor) -> Tensor:
        logits = body(functional.embedding(tokens, table) + positions)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    x, y = (torch.from_numpy(array).split(task.batch_size) for array in task.generate_windows())
    batches = list(zip(x, y, strict=True))
    compiled = _apply_config(compute_loss, config, is_dynamic=False)
    return _bind_batches(compiled, optimizer, batches[:1]), _bind_batches(compiled, optimizer, batches)
