"""The ops that ONNX Runtime's own tools write, against that runtime."""

from itertools import product

import numpy as np
import onnx
from conftest import run_onnxruntime, solder
from test_op_sweeps import Sweep, ints


def int32(*values):
    return np.array(values, "i")


def check_everywhere(sweep):
    """As Solder runs it, as it saves it, and in standard ops."""
    expected = sweep.in_onnxruntime(check=False)
    sweep.check(expected)
    for target in ("solder", "onnx"):
        solder("optimize", "sweep.onnx", "-o", "out.onnx", "--target", target, "--no-verify")
        sweep.compare(run_onnxruntime("out.onnx", sweep.inputs, check=False), expected)


def test_simplified_layer_norm():
    sweep = Sweep(14)
    x = sweep.normal(2, 3, 4)
    sweep.case("SimplifiedLayerNormalization", x, sweep.normal(4), outputs=2)
    sweep.case("SimplifiedLayerNormalization", x, sweep.normal(3, 4), axis=1, epsilon=0.1)
    sweep.check(sweep.in_onnxruntime(check=False))


def test_embed_layer_norm():
    sweep = Sweep(14)
    ids, segments = sweep.given(int32([1, 6, 0], [2, 2, 5])), int32([0, 1, 1], [1, 0, 0])
    for has_all, places in product([False, True], [None, int32([4, 0, 2])]):
        kinds = (
            [segments, sweep.normal(2, 8), int32([1, 1, 0], [1, 1, 1])] if has_all else [None] * 3
        )
        tables = sweep.normal(7, 8), sweep.normal(5, 8), kinds[1], sweep.normal(8), sweep.normal(8)
        operands = ids, kinds[0], *tables, kinds[2], places
        sweep.case("com.microsoft.EmbedLayerNormalization", *operands, outputs=3)
    check_everywhere(sweep)


def test_attention():
    sweep = Sweep(14)
    op = "com.microsoft.Attention"
    projected = sweep.normal(2, 3, 4), sweep.normal(4, 24), sweep.normal(24)
    for past, is_causal in product([0, 2], [0, 1]):
        keys = 3 + past
        raw = sweep.random.integers(0, 2, (2, 3, keys), "i") | (np.arange(keys) == 0)
        for mask in (None, int32(2, 3), int32(2, 3, 0, past), raw[:, 0], raw):
            cache = sweep.normal(2, 2, 2, past, 4) if past else None
            operands = *projected, None if mask is None else sweep.given(mask), cache
            sweep.case(op, *operands, outputs=1 + bool(past), num_heads=2, unidirectional=is_causal)
    settings = {"qkv_hidden_sizes": [6, 6, 12], "scale": 0.3, "mask_filter_value": -2.0}
    sweep.case(op, *projected, int32(1, 2), None, sweep.normal(1, 2, 3, 3), num_heads=2, **settings)
    check_everywhere(sweep)


def rotary_tables(sweep, pairs):
    angles = sweep.random.uniform(0, 6, (12, pairs)).astype("f")
    return np.cos(angles), np.sin(angles)


def test_rotary_embedding():
    sweep = Sweep(14)
    op = "com.microsoft.RotaryEmbedding"
    for places, interleaved in product([ints(2), ints([0, 5, 1], [7, 7, 2])], [0, 1]):
        for shape in [(2, 3, 16), (2, 2, 3, 8)]:
            x = sweep.normal(*shape)
            sweep.case(op, x, places, *rotary_tables(sweep, 4), interleaved=interleaved)
        part = {"rotary_embedding_dim": 4, "num_heads": 2, "interleaved": interleaved}
        sweep.case(op, sweep.normal(2, 3, 16), places, *rotary_tables(sweep, 2), **part)
    check_everywhere(sweep)


def test_group_query_attention():
    sweep = Sweep(14)
    # The queries in a row, each row's keys, and the room in the cache.
    steps = [(4, [4, 4], None), (4, [4, 4], 0), (1, [3, 5], 4), (1, [3, 5], 8), (3, [5], 2)]
    forms = ["plain", "packed", "turned", "placed", "window", "capped", "biased", "sinks", "smooth"]
    for (count, lengths, room), form in list(product(steps, forms))[::2]:
        batch, total = len(lengths), max(lengths)
        qkv = [sweep.normal(batch, count, 32 * heads) for heads in (4, 2, 2)]
        if form == "packed":
            qkv = [sweep.normal(batch, count, 32 * 8), None, None]
        past = [None if room is None else sweep.normal(batch, 2, room, 32) for _ in "kv"]
        places = sweep.random.integers(0, 8, (batch, count))
        more, settings = {
            "turned": (rotary_tables(sweep, 16), {"do_rotary": 1}),
            "placed": (
                [*rotary_tables(sweep, 8), places],
                {"do_rotary": 1, "rotary_interleaved": 1},
            ),
            "window": ([], {"local_window_size": 2}),
            "capped": ([], {"softcap": 0.5, "scale": 0.3}),
            "biased": ([None] * 3 + [sweep.normal(batch, 1, count, total)], {}),
            "sinks": ([None] * 4 + [sweep.normal(4)], {}),
            "smooth": ([], {"smooth_softmax": 1}),
        }.get(form, ([], {}))
        operands = *qkv, *past, sweep.given(int32(*lengths) - 1), np.array(total, "i"), *more
        settings |= {"num_heads": 4, "kv_num_heads": 2}
        sweep.case("com.microsoft.GroupQueryAttention", *operands, outputs=3, **settings)
    check_everywhere(sweep)


def test_a_form_that_does_not_run_is_kept_and_refused_by_name():
    sweep = Sweep(14)
    operands = sweep.normal(2, 3, 4), sweep.normal(4, 24), sweep.normal(24)
    sweep.case("com.microsoft.Attention", *operands, num_heads=2, do_rotary=1)
    solder("optimize", sweep.save(), "-o", "out.onnx")
    [node] = onnx.load("out.onnx").graph.node
    assert (node.domain, node.op_type, len(node.attribute)) == ("com.microsoft", "Attention", 2)
    np.savez("in.npz", **sweep.inputs)
    said = solder("run", "out.onnx", "--inputs", "in.npz", "-o", "y", status=2).stderr
    assert "'do_rotary' is not supported" in said
