"""Train a small GPT on characters, evaluate it on the last 10% of the text, and generate text.

The result in docs/gallery.md is for data/tinyshakespeare of https://github.com/karpathy/char-rnn.
"""

import argparse
from pathlib import Path

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a text file in UTF-8")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--validation", type=float, help="fraction of the training text to hold out for tuning")
parser.add_argument("--precision", default="float32", help="or bfloat16, which is faster on some CPUs")
options = parser.parse_args()

text = options.data.read_text("utf-8")
train_text, test_text = text[: -len(text) // 10], text[-len(text) // 10 :]
characters = nn.Vocabulary.of_characters(train_text)

blocks = [
    nn.TransformerBlock(
        4, 512, causal=True, dropout=0.05, attention_dropout=0, norm="rms", rotary=nn.RotaryEmbedding()
    )
    for _ in range(4)
]
network = nn.Sequential(nn.Embedding(len(characters), 128), *blocks, nn.RMSNorm(), nn.Dense(len(characters)))
model = nn.models.LanguageModel(network, tokenizer=characters, context_length=100, seed=0)
model.fit(
    train_text,
    optimizer=nn.AdamW(nn.OneCycle(3e-3, epochs=options.epochs, rising=0.05), beta2=0.99, weight_decay=0.2),
    epochs=options.epochs,
    batch_size=16,
    validation=options.validation,
    precision=options.precision,
)
model.save("gpt.safetensors")

print(model.generate(train_text[:15], max_new_tokens=400, temperature=0.7, sliding_window=True))
loss = model.evaluate(test_text)["loss"]
print(f"test loss: {loss:.3f} nats per token")
