"""These run where PyTorch is, on the abi3 wheel. tools/library/test_packages.py starts them."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import solder.torch
import torch

ADAMW = {"optimizer": "adamw", "lr": 1e-3}


@pytest.fixture(autouse=True)
def seeded_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)


def command(*args, status=0):
    binary = Path(solder.__file__).with_name("bin") / "solder"
    done = subprocess.run([binary, *map(str, args)], capture_output=True, text=True, check=False)
    print(done.stderr, file=sys.stderr)
    assert done.returncode == status
    return done


def train_in_pytorch(module, batches, loss_of, *, optimizer, lr):
    kind = torch.optim.AdamW if optimizer == "adamw" else torch.optim.SGD
    update = kind([x for x in module.parameters() if x.requires_grad], lr)
    losses = []
    for batch in batches:
        update.zero_grad()
        loss = loss_of(module, batch)
        loss.backward()
        update.step()
        losses.append(loss.item())
    return losses


def assert_same_state(module, right):
    for (name, got), wanted in zip(
        module.state_dict().items(), right.state_dict().values(), strict=True
    ):
        # A key's bias has a gradient of rounding errors alone, which AdamW magnifies.
        if not name.endswith("key.bias"):
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5, msg=name)


def assert_follows_pytorch(module, batches, loss_of, settings=ADAMW, **more):
    twin = copy.deepcopy(module)
    trainer = solder.torch.Trainer(module, batches[0], **settings, **more)
    losses = [trainer.step(batch) for batch in batches]
    trainer.write_back()
    assert losses == pytest.approx(train_in_pytorch(twin, batches, loss_of, **settings), rel=1e-4)
    assert_same_state(module, twin)
    return trainer
