"""The command line's .safetensors files, against the modules that they are for."""

import copy
import json

import numpy as np
import pytest
import torch
from conftest import ADAMW, assert_same_state, command, train_in_pytorch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 6)
        self.mix = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.Tanh(), nn.LayerNorm(6))
        self.head = nn.Linear(6, 9, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask):
        x = self.mix(self.embed(ids))
        return self.head(x + (x * mask[..., None]).sum(1, keepdim=True) / 4)


@pytest.fixture(params=["torchscript", "dynamo"])
def module(request):
    """The file has fresh weights, some of them equal, and the module has others."""
    module, axes = Tagger().eval(), {0: "batch", 1: "length"}
    sizes = {"dynamic_shapes": (axes, axes)}
    if request.param == "torchscript":
        sizes = {"dynamic_axes": {"ids": axes, "mask": axes}, "dynamo": False}
    example = torch.ones(2, 3).long(), torch.ones(2, 3)
    torch.onnx.export(
        module, example, "m.onnx", input_names=["ids", "mask"], output_names=["y"], **sizes
    )
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    save_model(module, "w.safetensors")
    return module


def test_run_and_train_take_a_modules_weights_and_train_gives_them_back(module):
    inputs = {"ids": torch.randint(9, (3, 5)), "mask": torch.ones(3, 5)}
    save_file(inputs, "x.safetensors")
    run = ["run", "m.onnx", "--inputs", "x.safetensors", "-o", "y.npz", "--weights"]
    command(*run, "w.safetensors")
    np.testing.assert_allclose(np.load("y.npz")["y"], module(**inputs).detach(), atol=1e-4)
    for weights, cause in [
        ({"mix.1.weight": torch.ones(6, 5)}, "'mix.1.weight' is float[6,5]"),
        ({"other.weight": torch.ones(1)}, "names are like 'other.weight'"),
        ({"mix.1.bias": torch.ones(6), "gone": torch.ones(2)}, "no place for 'gone'"),
    ]:
        save_file(weights, "bad.safetensors")
        assert cause in command(*run, "bad.safetensors", status=2).stderr

    rows = [torch.randint(9, (2, length)) for length in (3, 7, 2, 4, 5)]
    examples = [{"ids": x.tolist(), "mask": [1] * len(x), "labels": y.tolist()} for x, y in rows]
    with open("data.jsonl", "w") as file:  # noqa: PTH123
        print(*map(json.dumps, examples), sep="\n", file=file)
    flags = "--loss cross-entropy --batch-size 2 --epochs 1 --no-shuffle --optimizer adamw --json"
    files = ["--data", "data.jsonl", "--weights", "w.safetensors", "-o", "tuned.safetensors"]
    losses = json.loads(command("train", "m.onnx", *files, *flags.split()).stdout)["losses"]

    def loss_of(module, batch):
        ids, labels = (nn.utils.rnn.pad_sequence(x, True, -100) for x in zip(*batch, strict=True))
        scores = module(ids.clamp(0), (ids >= 0).float())
        return nn.functional.cross_entropy(scores.transpose(1, 2), labels)

    tuned = copy.deepcopy(module)
    right = train_in_pytorch(module, [rows[:2], rows[2:4], rows[4:]], loss_of, **ADAMW)
    assert losses == pytest.approx(right, rel=1e-4)
    assert len(load_file("tuned.safetensors")) == len(list(module.parameters()))
    load_model(tuned, "tuned.safetensors")
    assert_same_state(tuned, module)
