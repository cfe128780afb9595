"""A small Llama with a key-value cache, in the spellings that exporters give it."""

import numpy as np
import onnx
from onnx.numpy_helper import from_array

WORDS, WIDTH, LAYERS, PLACES = 320, 64, 2, 256
CACHES = {f"present_{kind}{i}": f"past_{kind}{i}" for i in range(LAYERS) for kind in "kv"}
MASKINGS = {
    "lowest": "b# = Where(seen, zero, lowest) m# = Add(s#, b#) w# = Softmax(m#)",
    "guarded": """b# = Where(seen, zero, never) m# = Add(s#, b#) u# = Softmax(m#)
        nan# = IsNaN(u#) w# = Where(nan#, zero, u#)""",
    "filled": "m# = Where(seen, s#, lowest) w# = Softmax(m#)",
}
START = """
    ps = Shape(past_k0) p = Gather(ps, two) is = Shape(ids) n = Gather(is, one) t = Add(p, n)
    at = Range(p, t, one) keys = Range(nil, t, one) queries = Unsqueeze(at, last)
    before = LessOrEqual(keys, queries) real = Cast<to = 9>(mask) rows = Unsqueeze(real, middle)
    seen = And(before, rows) cos = Gather(cosines, at) sin = Gather(sines, at)
    x0 = Gather(table, ids)"""
TURN = """@a#, @b# = Split<axis = 3, num_outputs = 2>(@h#) @n# = Neg(@b#)
    @t# = Concat<axis = -1>(@n#, @a#) @c# = Mul(@h#, cos) @s# = Mul(@t#, sin) @r# = Add(@c#, @s#)"""
HEADS = "@l# = MatMul(x#, w@#) @v# = Reshape(@l#, @split) @h# = Transpose<perm = [0, 2, 1, 3]>(@v#)"
REPEAT = """@u# = Unsqueeze(present_@#, third) @e# = Expand(@u#, twice)
    @z# = Shape<end = 1>(present_@#) @y# = Shape<start = 2>(present_@#)
    @f# = Concat<axis = 0>(@z#, four, @y#) @all# = Reshape<allowzero = 1>(@e#, @f#)"""


def layer(masking):
    def for_each(kinds, text):
        return " ".join(text.replace("@", kind) for kind in kinds)

    return f"""{for_each("qkv", HEADS)} {for_each("qk", TURN)}
        present_k# = Concat<axis = -2>(past_k#, kr#) present_v# = Concat<axis = -2>(past_v#, vh#)
        {for_each("kv", REPEAT)} kT# = Transpose<perm = [0, 1, 3, 2]>(kall#)
        raw# = MatMul(qr#, kT#) s# = Mul(raw#, scale) {MASKINGS[masking]} y# = MatMul(w#, vall#)
        j# = Transpose<perm = [0, 2, 1, 3]>(y#) g# = Reshape(j#, joined) o# = MatMul(g#, wo#)
        x+ = Add(x#, o#)"""


def decoder(masking="lowest", length="S"):
    """Its head is its embedding, stored a second time."""
    rng = np.random.default_rng(0)
    angles = np.tile(np.arange(PLACES)[:, None] / 10.0 ** np.linspace(0, 3, 8), 2)
    table = rng.normal(size=(WORDS, WIDTH))
    floats = {"table": table, "head": table.T, "cosines": np.cos(angles), "sines": np.sin(angles)}
    floats |= {"zero": 0, "lowest": np.finfo("f").min, "never": -np.inf, "scale": 0.25}
    for i in range(LAYERS):
        for kind, width in {"q": 64, "k": 32, "v": 32, "o": 64}.items():
            floats[f"w{kind}{i}"] = rng.normal(size=(WIDTH, width)) / 8
    ints = {"nil": 0, "one": 1, "two": 2, "last": [-1], "middle": [1, 2], "third": [2], "four": [4]}
    ints |= {"qsplit": [0, 0, 4, 16], "ksplit": [0, 0, 2, 16], "vsplit": [0, 0, 2, 16]}
    ints |= {"twice": [2, 1, 1], "joined": [0, 0, 64]}
    layers = [layer(masking).replace("#", str(i)).replace("+", str(i + 1)) for i in range(LAYERS)]
    past = ", ".join(f"float[B,2,P,16] {name}" for name in CACHES.values())
    present = ", ".join(f"float[B,2,T,16] {name}" for name in CACHES)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18]>
        g (int64[B,{length}] ids, int64[B,T] mask, {past})
        => (float[B,{length},{WORDS}] logits, {present})
        {{ {START} {" ".join(layers)} logits = MatMul(x{LAYERS}, head) }}"""
    )
    used = {name for node in model.graph.node for name in node.input}
    for dtype, arrays in ((np.float32, floats), (np.int64, ints)):
        model.graph.initializer.extend(
            from_array(np.array(x, dtype), name) for name, x in arrays.items() if name in used
        )
    return model


def feeds(batch, prompt, tokens, seed=0):
    """The inputs of each run. Row i is padded with i places on the left."""
    ids = np.random.default_rng(seed).integers(0, WORDS, (batch, prompt + tokens))
    mask = (np.arange(prompt + tokens) >= np.arange(batch)[:, None]).astype(np.int64)
    empty = {name: np.zeros((batch, 2, 0, 16), np.float32) for name in CACHES.values()}
    yield {"ids": ids[:, :prompt], "mask": mask[:, :prompt]} | empty
    for end in range(prompt + 1, prompt + tokens + 1):
        yield {"ids": ids[:, end - 1 : end], "mask": mask[:, :end]}
