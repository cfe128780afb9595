"""The models that the benchmark runs, each as a PyTorch module with its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.nn import (
    GELU,
    Conv2d,
    Dropout,
    GroupNorm,
    LayerNorm,
    Linear,
    ModuleList,
    Sequential,
    SiLU,
)

Built = tuple[Any, dict[str, Any]]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RATE = 1e-4
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def module_of(parts: Any, forward: Callable[..., Any]) -> Any:
    module = torch.nn.Module()
    module.parts, module.forward = parts, forward
    return module


def regression(sizes: tuple[int, ...], trains: bool) -> Built:
    width = sizes[-1]
    up = [LayerNorm(width), Linear(width, 4 * width), GELU(), Dropout(0.1)]
    block = Sequential(*up, Linear(4 * width, width), Dropout(0.1))
    first, last = Linear(width, width), Linear(width, width)

    def forward(x: Any) -> Any:
        h = first(x)
        y = last(block(h) + h)
        return y.mean() if trains else y

    return module_of(ModuleList([first, block, last]), forward), {"x": torch.rand(sizes)}


def tokens(batch: int, length: int) -> dict[str, Any]:
    ids = torch.randint(1000, 20000, (batch, length))
    return {"ids": ids, "mask": torch.ones_like(ids)}


def language(kind: str, repository: str, batch: int, length: int) -> Built:
    model = getattr(transformers, kind).from_pretrained(repository)
    model.config.use_cache = False
    return module_of(model, lambda ids, mask: model(ids, attention_mask=mask)[0]), tokens(
        batch, length
    )


def classifier() -> Built:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)

    def loss(ids: Any, mask: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(ids, attention_mask=mask)[0], labels)

    return module_of(model, loss), tokens(16, 128) | {"labels": torch.randint(2, (16,))}


def resnet() -> Built:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return module_of(model, lambda x: model(x)[0]), {"x": torch.randn(1, 3, 224, 224)}


def mobilenet() -> Built:
    """Its weights are random, and its batch norms have the statistics of one batch."""
    config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(config).train()
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1
    with torch.no_grad():
        model(torch.randn(2, 3, 224, 224))
    return module_of(model, lambda x: model(x)[0]), {"x": torch.randn(1, 3, 224, 224)}


def unet() -> Built:
    def block(inputs: int, width: int) -> Any:
        layers = (
            (Conv2d(size, width, 3, padding=1), GroupNorm(8, width), SiLU())
            for size in (inputs, width)
        )
        return Sequential(*chain.from_iterable(layers))

    down = ModuleList([block(3, 32), block(32, 64), block(64, 128)])
    up = ModuleList([block(128 + 64, 64), block(64 + 32, 32)])
    head = Conv2d(32, 2, 1)

    def forward(x: Any) -> Any:
        skips = [down[0](x)]
        for stage in down[1:]:
            skips.append(stage(torch.nn.functional.max_pool2d(skips[-1], 2)))
        y = skips.pop()
        for stage in up:
            y = torch.nn.functional.interpolate(y, scale_factor=2, mode="bilinear")
            y = stage(torch.cat([y, skips.pop()], 1))
        return head(y)

    return module_of(ModuleList([down, up, head]), forward), {"x": torch.randn(1, 3, 160, 160)}


@dataclass
class Workload:
    title: str
    build: Callable[[], Built]
    target: float  # Times the fastest of the rivals.
    rivals: tuple[str, ...] = ("ort",)
    optimizer: str = ""

    def module(self, *, drops: bool = True) -> Built:
        """The same weights and inputs in every process."""
        torch.manual_seed(0)
        module, inputs = self.build()
        return module.train(drops and bool(self.optimizer)), inputs

    def export(self, path: Path, *, drops: bool = True) -> dict[str, Any]:
        module, inputs = self.module(drops=drops)
        modes = torch.onnx.TrainingMode
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["y"],
            opset_version=17,
            dynamo=False,
            training=modes.TRAINING if module.training else modes.EVAL,
            do_constant_folding=not self.optimizer,
            dynamic_axes={
                name: {0: "batch", 1: "sequence"} for name in inputs if name in ("ids", "mask")
            },
        )
        return {name: value.numpy() for name, value in inputs.items()}


def quantized_minilm_inputs() -> Built:
    ids, mask = tokens(4, 64).values()
    return torch.nn.Identity(), {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": 0 * ids,
    }


@dataclass
class Quantized(Workload):
    """A file from the hub. Only its inputs are built."""

    repository: str = ""
    file: str = "onnx/model_quantized.onnx"

    def unquantized(self) -> str:
        return str(hf_hub_download(self.repository, "onnx/model.onnx"))

    def export(self, path: Path, *, drops: bool = True) -> dict[str, Any]:
        model = onnx.load(hf_hub_download(self.repository, self.file))
        result = model.graph.output[0]
        model.graph.node.append(onnx.helper.make_node("Identity", [result.name], ["y"]))
        result.name = "y"
        onnx.save(model, path)
        return {name: value.numpy() for name, value in self.module(drops=drops)[1].items()}


TORCH = ("eager", "compile")
LARGE, SMALL = (2, 768, 768), (64, 128, 128)
BERT = partial(language, "AutoModel", "google-bert/bert-base-uncased")
WORKLOADS: dict[str, Workload] = {
    "train-large": Workload(
        "Training step, [2,768,768]", partial(regression, LARGE, True), 1.25, TORCH, "sgd"
    ),
    "train-small": Workload(
        "Training step, [64,128,128]", partial(regression, SMALL, True), 2.1, TORCH, "sgd"
    ),
    "infer-large": Workload(
        "Inference, [2,768,768]", partial(regression, LARGE, False), 1.1, ("ort", *TORCH)
    ),
    "infer-small": Workload(
        "Inference, [64,128,128]", partial(regression, SMALL, False), 1.25, ("ort", *TORCH)
    ),
    "bert-1": Workload("BERT-base, 1x128", partial(BERT, 1, 128), 1.1),
    "bert-8": Workload("BERT-base, 8x128", partial(BERT, 8, 128), 1.1),
    "minilm": Workload(
        "all-MiniLM-L6-v2, 1x16", partial(language, "AutoModel", MINILM, 1, 16), 1.1
    ),
    "minilm-8-bit": Quantized(
        "all-MiniLM-L6-v2 in 8 bits, 4x64",
        quantized_minilm_inputs,
        1.1,
        repository="Xenova/all-MiniLM-L6-v2",
    ),
    "distilgpt2": Workload(
        "distilgpt2, 1x256",
        partial(language, "AutoModelForCausalLM", "distilbert/distilgpt2", 1, 256),
        1.1,
    ),
    "fine-tune": Workload("Fine-tuning all-MiniLM-L6-v2, 16x128", classifier, 1.5, TORCH, "adamw"),
    "resnet-50": Workload("ResNet-50, 1x224x224", resnet, 1.1),
    "mobilenet": Workload("MobileNetV2, 1x224x224", mobilenet, 1.1),
    "unet": Workload("U-Net, 1x160x160", unet, 1.2),
}
