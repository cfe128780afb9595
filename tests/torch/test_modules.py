"""What the module decides, what is refused, and the settings."""

import copy
import subprocess
import sys

import pytest
import solder.torch
import torch
from conftest import ADAMW, assert_follows_pytorch, assert_same_state, train_in_pytorch
from torch import nn
from torch.nn import functional

SGD = {"optimizer": "sgd", "lr": 0.1}


class Net(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.fc, self.loss = nn.Linear(4, 4), loss
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        return self.loss(self, self.fc(x))


def called(module, batch):
    return module(*batch)


def squares(_, y):
    return y.square().mean()


def sequences(*sizes):
    return [(torch.randn(rows, length, 4),) for rows, length in sizes]


def test_importing_solder_imports_no_pytorch():
    subprocess.run(
        [sys.executable, "-c", "import solder, sys; assert 'torch' not in sys.modules"], check=True
    )


def test_a_loss_function_a_batch_norm_and_a_frozen_layer():
    layers = [nn.Conv2d(2, 3, 3), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
    module = nn.Sequential(*layers, nn.Linear(16, 3))
    module[0].requires_grad_(False)
    batches = [(torch.randn(rows, 2, 6, 6), torch.randint(3, (rows,))) for rows in (1, 5, 2)]

    def loss(output, batch):
        return functional.cross_entropy(output, batch[1], label_smoothing=0.1)

    trainer = assert_follows_pytorch(module, batches, lambda m, b: loss(m(b[0]), b), SGD, loss=loss)
    with pytest.raises(solder.Error, match=r"batch\[0\] is \[2, 2, 7, 7\].*\[any, 2, 6, 6\]"):
        trainer.step((torch.randn(2, 2, 7, 7), torch.zeros(2).long()))
    with pytest.raises(solder.Error, match="7"):
        trainer.step((torch.randn(2, 2, 6, 6), torch.tensor([0, 7])))
    trainer.write_back()
    assert module[2].num_batches_tracked == 3
    module.eval()
    right = loss(module(batches[1][0]), batches[1]).item()
    assert trainer.evaluate(batches[1]).loss == pytest.approx(right, rel=1e-4)
    with pytest.raises(solder.Error, match="mode or requires_grad have changed"):
        trainer.step(batches[1])


def test_no_grad_an_unused_parameter_and_one_tensor_given_twice():
    class Twice(Net):
        def forward(self, x, target):
            with torch.no_grad():
                target = self.fc(target).tanh()
            return {"loss": functional.mse_loss(self.fc(x), target)}

    module = Twice(None)
    module.unused = nn.Parameter(torch.ones(2))
    x = torch.randn(3, 4)
    batches = [{"x": x, "target": x}, {"target": torch.randn(5, 4), "x": torch.randn(5, 4)}]
    assert_follows_pytorch(module, batches, lambda m, b: m(**b)["loss"])


def test_losses_keep_pytorchs_slopes_where_they_saturate():
    def loss(_, y):
        target = (y.detach() > 0).float().roll(1, 0)
        plain = functional.binary_cross_entropy(y.sigmoid(), target)
        with_logits = functional.binary_cross_entropy_with_logits(y, target)
        return plain + with_logits - functional.logsigmoid(y).mean()

    [(x,)] = sequences((3, 2))
    assert_follows_pytorch(Net(loss), [(x,), (x * 1000,), (x,)], called, SGD | {"lr": 1e-3})


def test_a_batch_norm_that_is_called_twice_and_an_edited_buffer():
    module = Net(lambda self, y: (self.norm(y) - self.norm(y.exp())).square().mean())
    module.norm = nn.BatchNorm1d(2)
    batches = sequences((2, 2), (3, 2))
    trainer = assert_follows_pytorch(module, batches, called, SGD)
    right = copy.deepcopy(module).eval()(*batches[0]).item()
    assert trainer.evaluate(batches[0]).loss == pytest.approx(right, rel=1e-5)
    module.norm.running_mean.data += 1
    with pytest.raises(solder.Error, match="have changed"):
        trainer.step(batches[0])


def test_dropout_stays_on_in_training_and_off_in_evaluation():
    def loss(self, y):
        return functional.dropout1d(y.exp(), 0.5, self.training).mean()

    module, [batch] = Net(loss), sequences((1, 2))
    trainer = solder.torch.Trainer(module, batch, lr=0)
    rows = module.fc(batch[0]).exp().mean(2)[0].tolist()
    assert trainer.evaluate(batch).loss == pytest.approx(sum(rows) / 2)
    losses = {trainer.step(batch) for _ in range(50)}
    assert sorted(losses) == pytest.approx(sorted([0, *rows, sum(rows)]))


def test_accumulating_weighs_each_batch_and_a_checkpoint_needs_no_first_weights():
    module, batches = Net(squares), sequences((2, 3), (5, 3), (4, 3), (3, 3))
    twin = copy.deepcopy(module)
    trainer = solder.torch.Trainer(module, batches[0], accumulate=2, **ADAMW)
    assert trainer.step(batches[0]) == pytest.approx(twin(*batches[0]).item())
    with pytest.raises(solder.Error, match="1 of its 2 batches"):
        trainer.save_checkpoint("c.npz")
    trainer.step(batches[1])
    trainer.save_checkpoint("c.npz")
    fresh = Net(squares)
    resumed = solder.torch.Trainer(fresh, batches[0], resume="c.npz")
    for batch in batches[2:]:
        resumed.step(batch)
    resumed.write_back()
    assert resumed.steps_done == 2
    wholes = [(torch.cat([a, b]),) for (a,), (b,) in (batches[:2], batches[2:])]
    train_in_pytorch(twin, wholes, called, **ADAMW)
    assert_same_state(fresh, twin)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 1

    @staticmethod
    def backward(_, gradient):
        return -gradient


def remembering(self, y):
    self.seen += y.detach().mean((0, 1))
    return y.mean()


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda _, y: y.mean() if y.sum() > 0 else y.max(), r"depends on the data.*y\.sum\(\) > 0"),
        (lambda _, y: y.sum() / int(y.shape[1]), r"froze axis 1 of batch\[0\] at 6"),
        (lambda _, y: y.sum() / len(y), r"froze axis 0 of batch\[0\] at 2"),
        (lambda _, y: Reversed.apply(y).mean(), "custom backward.*Reversed"),
        (lambda _, y: (y.register_hook(torch.tanh), y.mean())[1], "gives a tensor a hook"),
        (lambda _, y: (y * torch.rand_like(y)).mean(), "draws random numbers"),
        (remembering, "updates.*'seen'"),
        (lambda _, y: y, "no scalar loss"),
    ],
)
def test_an_unfaithful_export_is_refused(loss, cause):
    module = Net(loss)
    before = copy.deepcopy(module)
    with pytest.raises(solder.Error, match=cause):
        solder.torch.Trainer(module, *sequences((2, 6)))
    assert_same_state(module, before)


def test_a_frozen_size_is_taken_when_sizes_are_fixed():
    module = Net(lambda _, y: y.square().sum() / len(y))
    assert_follows_pytorch(module, sequences((5, 2), (5, 2)), called, dynamic=False)


def test_a_branch_on_a_size_or_on_the_mode_is_refused_where_it_matters():
    def loss(self, y):
        return y.square().mean() * (2 if y.shape[1] > 8 else 1) * (1 if self.training else 3)

    short, one, long = sequences((2, 6), (1, 1), (2, 9))
    trainer = assert_follows_pytorch(Net(loss), [short, one], called)
    with pytest.raises(solder.Error, match=r"holds only if batch\[0\].shape\[1\] <= 8"):
        trainer.step(long)
    with pytest.raises(solder.Error, match="depends on the mode"):
        trainer.evaluate(short)
    assert trainer.step(short) > 0
