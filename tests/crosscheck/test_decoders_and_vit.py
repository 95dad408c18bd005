"""Tiny random GPT-2, Llama and ViT models give the outputs, tokens and training losses of Transformers."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

import fastnn as nn

SPECIAL_TOKENS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
GPT2 = SPECIAL_TOKENS | {"n_embd": 24, "n_head": 3, "n_layer": 2, "n_positions": 64}
GPT2 |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}
LLAMA = SPECIAL_TOKENS | SIZES | {"max_position_embeddings": 64}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
DECODERS = {
    "gpt2": ("gpt2", GPT2),
    "gpt2 untied": (
        "gpt2",
        GPT2 | {"tie_word_embeddings": False, "n_inner": 20, "activation_function": "relu"},
    ),
    "gpt2 scales": ("gpt2", GPT2 | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    "llama": ("llama", LLAMA | {"pad_token_id": 3, "mlp_bias": True}),
    "llama grouped": (
        "llama",
        LLAMA
        | {"num_key_value_heads": 2, "tie_word_embeddings": True, "attention_bias": True, "head_dim": 10},
    ),
    "llama linear": ("llama", LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": ("llama", LLAMA | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}}),
}
SEQUENCES = [np.random.default_rng(length).integers(3, 50, length) for length in (5, 30, 2, 17, 9, 24)]


def create_reference(directory, auto_class, model_type, config):
    torch.manual_seed(0)
    reference = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **config)).eval()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    reference.save_pretrained(directory)
    return reference


def create_decoders(name, directory):
    reference = create_reference(directory, transformers.AutoModelForCausalLM, *DECODERS[name])
    return nn.models.LanguageModel.from_pretrained(directory), reference


def compute_text_loss(reference, sequences):
    labels = pad_sequence(list(map(torch.tensor, sequences)), batch_first=True, padding_value=-100)
    return reference(labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss


def assert_same_losses(model, reference, batches, compute_reference_loss):
    """Take twenty steps of AdamW on the `batches` in turn."""
    optimizer, losses, expected = nn.AdamW(2e-3), [], []
    reference_optimizer = torch.optim.AdamW([p for p in reference.parameters() if p.requires_grad], 2e-3)
    for batch in batches * (20 // len(batches)):
        losses.append(model.train_on_batch(*batch, optimizer=optimizer)["loss"])
        reference_optimizer.zero_grad()
        (loss := compute_reference_loss(reference, *batch)).backward()
        reference_optimizer.step()
        expected.append(loss.item())
    assert expected[-2] < 0.95 * expected[0]
    assert_allclose(losses, expected, rtol=1e-4)


@pytest.mark.parametrize("name", DECODERS)
def test_decoder_logits_and_fine_tuning_match(name, tmp_path):
    model, reference = create_decoders(name, tmp_path)
    for logits, tokens in zip(model.predict(SEQUENCES), SEQUENCES, strict=True):
        assert_allclose(logits, reference(torch.tensor(tokens[None])).logits[0].detach(), atol=3e-5)
    assert_same_losses(model, reference, [(SEQUENCES[:3],), (SEQUENCES[3:],)], compute_text_loss)


@pytest.mark.parametrize("name", DECODERS)
def test_greedy_tokens_match(name, tmp_path):
    model, reference = create_decoders(name, tmp_path)
    for actual, prompt in zip(
        model.generate(SEQUENCES, max_new_tokens=30, temperature=0), SEQUENCES, strict=True
    ):
        tokens = torch.tensor(prompt[None])
        expected = reference.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=30)
        assert_array_equal(actual, expected[0, len(prompt) :])


class LowRankUpdate(torch.nn.Module):
    def __init__(self, adapter):
        super().__init__()
        self.down, self.up = (torch.nn.Parameter(torch.tensor(p.numpy())) for p in (adapter.down, adapter.up))

    def forward(self, weight):
        return weight + 3 * (self.down @ self.up).T


def test_lora_fine_tuning_matches(tmp_path):
    model, reference = create_decoders("llama grouped", tmp_path)
    model.add_lora(rank=4, alpha=12, layers=["query", "value"])
    reference.requires_grad_(False)
    for block, layer in zip(model.network.blocks, reference.model.layers, strict=True):
        for name in ("query", "value"):
            update = LowRankUpdate(getattr(block.attention, name).adapter)
            parametrize.register_parametrization(
                getattr(layer.self_attn, f"{name[0]}_proj"), "weight", update
            )
    assert_same_losses(model, reference, [(SEQUENCES[:3],), (SEQUENCES[3:],)], compute_text_loss)


@pytest.mark.parametrize("config", [{}, {"qkv_bias": False, "hidden_act": "gelu_new", "image_size": 18}])
def test_vit_logits_and_fine_tuning_match(config, tmp_path):
    config = SIZES | {"image_size": 16, "patch_size": 4, "num_labels": 3} | config
    reference = create_reference(tmp_path, transformers.AutoModelForImageClassification, "vit", config)
    size = dict.fromkeys(("height", "width"), config["image_size"])
    processor = transformers.ViTImageProcessorPil(size=size, image_mean=[0.4, 0.5, 0.6], resample=3)
    processor.save_pretrained(tmp_path)
    model = nn.models.ImageClassifier.from_pretrained(tmp_path)
    images = list(map(Image.fromarray, np.random.default_rng(0).integers(0, 256, (8, 25, 31, 3), np.uint8)))
    assert_allclose(
        model.predict(images), reference(**processor(images, return_tensors="pt")).logits.detach(), atol=2e-5
    )

    def compute_image_loss(reference, images, labels):
        return reference(**processor(images, return_tensors="pt"), labels=torch.tensor(labels)).loss

    assert_same_losses(
        model, reference, [(images[:4], [0, 1, 2, 0]), (images[4:], [2, 1, 1, 0])], compute_image_loss
    )
