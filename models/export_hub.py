"""Export pretrained models from the Hugging Face hub: export_hub.py FOLDER [NAME...]

Each becomes FOLDER/NAME/model.onnx, with dynamic axes, and two sets of inputs of different sizes.
"""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

Inputs = dict[str, Any]
TOKENS = {0: "batch", 1: "sequence"}


def tokens(batch: int, length: int) -> Inputs:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask}


def typed_tokens(batch: int, length: int) -> Inputs:
    return tokens(batch, length) | {"token_type_ids": torch.randint(2, (batch, length))}


def pixels(batch: int, _length: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def decoder_tokens(batch: int, length: int) -> Inputs:
    return {"decoder_input_ids": torch.randint(1000, 20000, (batch, length // 2))}


def cached_tokens(batch: int, length: int) -> Inputs:
    past = {f"past_{i}": torch.randn(batch, 12, length - 3, 64) for i in range(12)}
    return tokens(batch, length) | {"input_ids": tokens(batch, 3)["input_ids"]} | past


def first_output(model: Any, inputs: Inputs) -> Inputs:
    return {"output": model(**inputs, return_dict=False)[0]}


def with_cache(model: Any, inputs: Inputs) -> Inputs:
    cache = transformers.DynamicCache()
    for layer in range(model.config.n_layer):
        cache.update(inputs.pop(f"past_{2 * layer}"), inputs.pop(f"past_{2 * layer + 1}"), layer)
    logits = model(**inputs, past_key_values=cache, use_cache=True).logits
    present = [part for layer in cache.layers for part in (layer.keys, layer.values)]
    return {"output": logits} | {f"present_{i}": part for i, part in enumerate(present)}


@dataclass
class Export:
    repository: str
    kind: str
    inputs: Callable[[int, int], Inputs]
    call: Callable[[Any, Inputs], Inputs] = first_output
    dynamo: bool = False

    def axes(self, name: str) -> dict[int, str]:
        if name.startswith("past_"):
            return {0: "batch", 2: "past"}
        if name == "attention_mask" and self.call is with_cache:
            return {0: "batch", 1: "total"}
        if name == "decoder_input_ids":
            return {0: "batch", 1: "decoded"}
        return {0: "batch"} if name in ("pixel_values", "input_features") else TOKENS

    def write(self, path: Path) -> None:
        model = getattr(transformers, self.kind).from_pretrained(self.repository).float().eval()
        model.config.use_cache = False
        sample = self.inputs(2, 12)

        def forward(*values: Any) -> Any:
            return tuple(self.call(model, dict(zip(sample, values, strict=True))).values())

        wrapper = torch.nn.Module()
        wrapper.model, wrapper.forward = model, forward
        axes = {name: self.axes(name) for name in sample}
        dynamic = (
            {"dynamic_shapes": (tuple(axes.values()),)} if self.dynamo else {"dynamic_axes": axes}
        )
        torch.onnx.export(
            wrapper.eval(),
            tuple(sample.values()),
            path,
            input_names=list(sample),
            output_names=list(self.call(model, dict(sample))),
            opset_version=18 if self.dynamo else 17,
            dynamo=self.dynamo,
            **dynamic,
        )


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
READY_MADE = "minilm-xenova"
EXPORTS = {
    "minilm": Export(MINILM, "AutoModel", typed_tokens),
    READY_MADE: Export("Xenova/all-MiniLM-L6-v2", "", typed_tokens),
    "bert-base": Export("google-bert/bert-base-uncased", "AutoModel", typed_tokens),
    "distilgpt2": Export("distilbert/distilgpt2", "AutoModelForCausalLM", tokens),
    "distilgpt2-cache": Export(
        "distilbert/distilgpt2", "AutoModelForCausalLM", cached_tokens, with_cache
    ),
    "smollm2": Export(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", tokens, dynamo=True
    ),
    "t5-small": Export(
        "google-t5/t5-small", "AutoModel", lambda b, n: tokens(b, n) | decoder_tokens(b, n)
    ),
    "whisper-tiny": Export(
        "openai/whisper-tiny",
        "AutoModel",
        lambda b, n: {"input_features": torch.randn(b, 80, 3000)} | decoder_tokens(b, n),
        dynamo=True,
    ),
    "resnet-50": Export("microsoft/resnet-50", "AutoModelForImageClassification", pixels),
}


def export(folder: Path, name: str) -> Path:
    """Does nothing if it is there already."""
    model, recipe = folder / name / "model.onnx", EXPORTS[name]
    if (model.parent / "inputs-1.npz").exists():
        return model
    model.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    if name == READY_MADE:
        shutil.copy(hf_hub_download(recipe.repository, "onnx/model.onnx"), model)
    else:
        with torch.no_grad():
            recipe.write(model)
    for index, sizes in enumerate([(1, 9), (3, 20)]):
        arrays = {key: value.numpy() for key, value in recipe.inputs(*sizes).items()}
        np.savez(model.parent / f"inputs-{index}.npz", **arrays)
    return model


if __name__ == "__main__":
    for chosen in sys.argv[2:] or EXPORTS:
        print(export(Path(sys.argv[1]), chosen))
