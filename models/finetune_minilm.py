"""Fine-tune all-MiniLM-L6-v2 with Solder, beside PyTorch: finetune_minilm.py SOLDER FOLDER

The texts are made from templates, and so are their labels.
"""

import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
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

Arrays = dict[str, Any]


class Classifier(torch.nn.Module):  # type: ignore[misc]  # The linters have no PyTorch.
    def __init__(self) -> None:
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained(NAME, add_pooling_layer=False)
        self.head = torch.nn.Linear(self.body.config.hidden_size, len(TOPICS))

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        tokens = self.body(input_ids=input_ids, attention_mask=attention_mask)[0]
        weights = attention_mask.unsqueeze(-1).float()
        return self.head((tokens * weights).sum(1) / weights.sum(1))


def write_data(folder: Path, words: slice, templates: slice) -> Arrays:
    examples = [
        (template.format(word), label)
        for label, topic in enumerate(TOPICS)
        for word in topic.split()[words]
        for template in TEMPLATES[templates]
    ]
    random.Random(0).shuffle(examples)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    encoded = tokenizer([text for text, _ in examples], padding=True, return_tensors="np")
    arrays = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    arrays["labels"] = np.array([label for _, label in examples])
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return arrays


def export(model: Classifier, data: Arrays, path: Path) -> None:
    names = ["input_ids", "attention_mask"]
    torch.onnx.export(
        model,
        tuple(torch.from_numpy(data[name][:2]) for name in names),
        path,
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names} | {"logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def train_in_pytorch(model: Classifier, data: Arrays) -> list[float]:
    model.body.embeddings.requires_grad_(False)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, RATE)
    starts = list(range(0, len(data["labels"]), BATCH)) * EPOCHS
    losses = []
    for step, start in enumerate(starts):
        falling = (len(starts) - step) / (len(starts) - WARMUP)
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / WARMUP, falling)
        batch = {name: torch.from_numpy(rows[start : start + BATCH]) for name, rows in data.items()}
        labels = batch.pop("labels")
        loss = torch.nn.functional.cross_entropy(model(**batch), labels)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        losses.append(loss.item())
    return losses


def accuracy_in_onnxruntime(path: Path, data: Arrays) -> float:
    inputs = {name: rows for name, rows in data.items() if name != "labels"}
    logits = onnxruntime.InferenceSession(path).run(None, inputs)[0]
    return float((logits.argmax(1) == data["labels"]).mean())


def main() -> int:
    solder, folder = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = Classifier().eval()
    data = write_data(folder / "train", slice(None, -4), slice(None, -2))
    held_out = write_data(folder / "held-out", slice(-4, None), slice(-2, None))
    export(model, data, folder / "classifier.onnx")

    command = f"""train classifier.onnx --data train --eval held-out --loss cross-entropy
        --freeze body.embeddings.* --batch-size {BATCH} --epochs {EPOCHS} --no-shuffle
        --optimizer adamw --lr {RATE} --warmup {WARMUP} --decay linear --clip-norm {CLIP}
        --report report.html -o tuned.onnx --json"""
    told = json.loads(subprocess.check_output([solder, *command.split()], cwd=folder))
    ours, theirs = np.array(told["losses"]), np.array(train_in_pytorch(model, data))
    print("| Step | Solder | PyTorch |\n|---|---|---|")
    for step in (1, *range(len(ours) // 6, len(ours) + 1, len(ours) // 6)):
        print(f"| {step} | {ours[step - 1]:.5f} | {theirs[step - 1]:.5f} |")
    apart = np.abs(ours / theirs - 1).max()
    before, after = (entry["accuracy"] for entry in told["evaluations"])
    served = accuracy_in_onnxruntime(folder / "tuned.onnx", held_out)
    print(f"The losses differ by at most {apart:.1e} of PyTorch's.")
    print(
        f"Held-out accuracy: {before:.1%} before, {after:.1%} after, {served:.1%} in ONNX Runtime."
    )
    return int(not (apart < 0.01 and before < after == served))


if __name__ == "__main__":
    sys.exit(main())
