"""Fine-tune all-MiniLM-L6-v2 with Solder, beside PyTorch: finetune_minilm.py FOLDER

The texts are made from templates, and so are their labels.
"""

import copy
import random
import sys
from typing import Any

import solder.torch
import torch
import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, EPOCHS, RATE, WARMUP, CLIP = 16, 3, 1e-4, 5, 1.0
# The last four words of each topic, and the last two templates, are only in the held-out texts.
TOPICS = [
    "soup bread pasta salad cheese pancake curry sandwich stew pie noodle omelette",
    "tennis football hockey rugby golf boxing cricket rowing baseball skiing volleyball marathon",
    "piano violin guitar drum opera trumpet choir melody flute symphony cello jazz",
    "rain storm snow fog thunder drizzle frost wind hail blizzard heatwave hurricane",
]
TEMPLATES = [
    "we talked about the {} all evening",
    "my neighbour has strong opinions on {}",
    "there was a long article about {} in the paper",
    "nobody expected so much {} this year",
    "she wrote to me about the {}",
    "is the {} really that important",
    "the children kept asking about the {}",
    "i had never thought much of {} before",
]

Batch = dict[str, Any]


def batches_of(words: slice, templates: slice, size: int) -> list[Batch]:
    """Each is padded to its own longest text."""
    examples = [
        (template.format(word), label)
        for label, topic in enumerate(TOPICS)
        for word in topic.split()[words]
        for template in TEMPLATES[templates]
    ]
    random.Random(0).shuffle(examples)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batches = []
    for start in range(0, len(examples), size):
        texts, labels = zip(*examples[start : start + size], strict=True)
        tokens = tokenizer(list(texts), padding=True, return_tensors="pt")
        batches.append({**tokens, "labels": torch.tensor(labels)})
    return batches


def train_in_solder(module: Any, loader: list[Batch]) -> list[float]:
    schedule: dict[str, Any] = {"warmup": WARMUP, "decay": "linear", "steps": len(loader)}
    trainer = solder.torch.Trainer(
        module, loader[0], optimizer="adamw", lr=RATE, clip_norm=CLIP, **schedule
    )
    losses = [trainer.step(batch) for batch in loader]
    trainer.write_back()
    return losses


def train_in_pytorch(module: Any, loader: list[Batch]) -> list[float]:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, RATE)
    losses = []
    for step, batch in enumerate(loader):
        falling = (len(loader) - step) / (len(loader) - WARMUP)
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / WARMUP, falling)
        loss = module(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        losses.append(loss.item())
    return losses


def accuracy_of(module: Any, batch: Batch) -> float:
    return float((module(**batch).logits.argmax(1) == batch["labels"]).float().mean())


def main() -> int:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForSequenceClassification
    module = kind.from_pretrained(NAME, num_labels=len(TOPICS))  # Its dropout is off.
    module.bert.embeddings.requires_grad_(False)
    loader = batches_of(slice(None, -4), slice(None, -2), BATCH) * EPOCHS
    [held_out] = batches_of(slice(-4, None), slice(-2, None), 32)

    before = accuracy_of(module, held_out)
    theirs = train_in_pytorch(copy.deepcopy(module), loader)
    ours = train_in_solder(module, loader)
    module.save_pretrained(sys.argv[1])
    after = accuracy_of(kind.from_pretrained(sys.argv[1]), held_out)

    print("| Step | Solder | PyTorch |\n|---|---|---|")
    for step in (1, *range(len(ours) // 6, len(ours) + 1, len(ours) // 6)):
        print(f"| {step} | {ours[step - 1]:.5f} | {theirs[step - 1]:.5f} |")
    apart = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
    print(f"The losses differ by at most {apart:.1e} of PyTorch's.")
    print(f"Held-out accuracy: {before:.1%} before, and {after:.1%} for the saved model.")
    return int(not (apart < 0.01 and before < after))


if __name__ == "__main__":
    sys.exit(main())
