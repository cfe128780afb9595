"""Examples of uneven length, and the files that hold them."""

import json
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import solder, solder_json

ROWS = [([3, 1, 2], [0, 1, 1]), ([2], [1]), ([1, 3], [1, 0]), ([3, 3, 1, 2], [0, 0, 1, 1])]
MASKED = "e = Gather(w, ids) f = Cast<to=1>(mask) m = Unsqueeze(f, last) h = Mul(e, m)"
KNOWN_ID = """e = Gather(w, ids) p = Equal(ids, four) q = Not(p) f = Cast<to=1>(q)
              m = Unsqueeze(f, last) h = Mul(e, m)"""


def save_model(body=MASKED, length="T"):
    """The length that a batch is padded to shows in its loss."""
    mask = f", int64[B,{length}] mask" if "mask" in body else ""
    onnx.save(
        onnx.parser.parse_model(
            f"""<ir_version: 10, opset_import: ["" : 18]>
            g (int64[B,{length}] ids{mask}) => (float[B,{length},2] y)
            <float[5,2] w = {{1, 2, 3, -1, 0.5, 1, -2, 1, 7, 9}}, int64[1] last = {{-1}},
             int64[1] along = {{1}}, int64 three = {{3}}, int64 four = {{4}}>
            {{ {body} c = ReduceMean(h, along) y = Add(h, c) }}"""
        ),
        "m.onnx",
    )


def examples():
    return [{"ids": x, "mask": [1] * len(x), "labels": y, "text": "a"} for x, y in ROWS]


def write_lines(rows):
    Path("d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(data, *flags, status=0):
    words = [
        "train",
        "m.onnx",
        "--data",
        data,
        "--loss",
        "cross-entropy",
        "--lr",
        0,
        "--no-shuffle",
    ]
    if status:
        return solder(*words, "--epochs", 1, *flags, status=status).stderr
    return solder_json(*words, "--epochs", 1, *flags)["losses"]


def loss_padded(rows, length, pad_id=0):
    def padded(parts, value):
        return np.array([part + [value] * (length - len(part)) for part in parts])

    ids, labels = zip(*rows, strict=True)
    mask = padded([[1] * len(x) for x in ids], 0)
    np.savez("p.npz", ids=padded(ids, pad_id), mask=mask, labels=padded(labels, -100))
    return train("p.npz")[0]


@pytest.mark.parametrize(("body", "pad_id"), [(MASKED, 0), (KNOWN_ID, 4)])
def test_each_batch_is_padded_to_its_own_longest(body, pad_id):
    save_model(body)
    write_lines(examples())
    right = [loss_padded(ROWS[:2], 3, pad_id), loss_padded(ROWS[2:], 4, pad_id)]
    assert train("d.jsonl", "--batch-size", 2) == right
    assert train("d.jsonl") == [loss_padded(ROWS, 4, pad_id)]


def test_held_out_examples_are_padded_as_those_that_it_trains_on():
    save_model(KNOWN_ID.replace("q = Not(p)", "r = Equal(ids, three) o = Or(p, r) q = Not(o)"))
    write_lines([{"ids": [2], "labels": [1]}, {"ids": [1, 2], "labels": [0, 1]}])
    Path("d.jsonl").rename("held.jsonl")  # It has neither of the ids that the model compares with.
    write_lines(examples())
    job = ["train", "m.onnx", "--data", "d.jsonl", "--loss", "cross-entropy", "--steps", 1]
    told = solder_json(*job, "--eval", "held.jsonl")["evaluations"]
    assert told == solder_json(*job, "--eval", "held.jsonl", "--pad", "ids=4")["evaluations"]


def test_a_fixed_length_is_filled_and_never_cut():
    write_lines(examples())
    save_model(length=6)
    assert train("d.jsonl") == [loss_padded(ROWS, 6)]
    save_model(length=3)
    assert "row 3 has length 4" in train("d.jsonl", status=2)


def test_padding_that_nothing_hides_must_be_given():
    save_model("h = Gather(w, ids)")
    write_lines(examples())
    assert "give --pad ids=VALUE" in train("d.jsonl", status=2)
    assert train("d.jsonl", "--pad", "ids=2") == [loss_padded(ROWS, 4, 2)]
    assert "cannot be padded with 0.5" in train("d.jsonl", "--pad", "ids=0.5", status=2)
    assert (
        "only train pads"
        in solder("run", "m.onnx", "--inputs", "d.jsonl", "-o", "y.npz", status=2).stderr
    )


def safetensors(arrays):
    header, body = {}, b""
    for name, array in arrays.items():
        offsets = [len(body), len(body) + array.nbytes]
        kind = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": offsets}
        body += array.tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def test_each_way_to_save_them_gives_one_loss():
    save_model()
    right = [loss_padded(ROWS, 4)]
    lines = "\r\n\r\n".join(map(json.dumps, examples()))
    for text in (lines, json.dumps(examples(), indent=1)):
        for encoding in ("utf-8-sig", "utf-16"):
            Path("d.json").write_bytes(text.encode(encoding))
            assert train("d.json") == right
    arrays = {}
    for name in ("ids", "mask", "labels"):
        arrays[name] = np.concatenate([row[name] for row in examples()]).astype(np.uint16)
        arrays[f"{name}.lengths"] = np.array([len(x) for x, _ in ROWS])
    np.savez("d.npz", **arrays)
    Path("d.safetensors").write_bytes(safetensors(arrays))
    assert train("d.npz") == train("d.safetensors") == right
    Path("d.safetensors").write_bytes(safetensors(arrays)[:-1])
    assert "cut short" in train("d.safetensors", status=2)
    np.savez("d.npz", **arrays | {"ids.lengths": np.array([3, 1, 2, 3])})
    assert "adds up to 9" in train("d.npz", status=2)


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        ({"mask": [1], "labels": [1]}, "'ids' is no array: example 3 lacks it"),
        ({"ids": ["a"], "mask": [1], "labels": [1]}, "example 3 has a JSON string"),
        ({"ids": [[1]], "mask": [1], "labels": [1]}, "example 3 has a list where a number"),
        ({"ids": 1, "mask": [1], "labels": [1]}, "example 3 has a number where a list"),
        ({"ids": [1], "mask": [1], "labels": [2]}, "has 2 in row 2"),
        (7, "example 3 is a JSON number"),
    ],
)
def test_a_bad_example_is_named(third, cause):
    save_model()
    write_lines([*examples()[:2], third])
    assert cause in train("d.jsonl", status=2)
