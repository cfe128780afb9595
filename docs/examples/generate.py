"""Continues a text with a decoder from the hub: generate.py "The capital of France is" """

import sys
from pathlib import Path
from typing import Any

import numpy as np
import solder
import torch
import transformers

NAME, MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("smollm2.onnx")
config = transformers.AutoConfig.from_pretrained(NAME)
caches = {f"present_{i}": f"past_{i}" for i in range(2 * config.num_hidden_layers)}


def cache_of(length: int) -> Any:
    return np.zeros((1, config.num_key_value_heads, length, config.head_dim), np.float32)


def export() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).float()

    def forward(ids: Any, mask: Any, *past: Any) -> Any:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = model(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    wrapper = torch.nn.Module()
    wrapper.model, wrapper.forward = model, forward
    past = [torch.from_numpy(cache_of(4)) for _ in caches]
    axes = {"ids": {1: "new"}, "mask": {1: "total"}} | {x: {2: "past"} for x in caches.values()}
    example = (torch.ones(1, 3).long(), torch.ones(1, 7).long(), *past)
    names = {"input_names": list(axes), "output_names": ["logits", *caches]}
    torch.onnx.export(wrapper.eval(), example, MODEL, dynamo=False, dynamic_axes=axes, **names)


if not MODEL.exists():
    export()
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
predictor = solder.Predictor(MODEL)
predictor.carry(caches)

tokens = tokenizer.encode(sys.argv[1])
inputs = {"ids": np.array([tokens])} | {name: cache_of(0) for name in caches.values()}
while len(tokens) < 60 and tokens[-1] != tokenizer.eos_token_id:
    logits = predictor.run(inputs | {"mask": np.ones((1, len(tokens)), np.int64)})["logits"]
    tokens.append(int(logits[0, -1].argmax()))
    inputs = {"ids": np.array([tokens[-1:]])}
print(tokenizer.decode(tokens))
