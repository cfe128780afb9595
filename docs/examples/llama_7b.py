"""Write llama-7b.onnx, to plan with. Its weights are holes in a file, which take no disk."""

import math
import os
from pathlib import Path

import onnx.parser
from onnx import TensorProto

LAYERS, WIDTH, HEADS, HIDDEN, WORDS, LENGTH = 32, 4096, 32, 11008, 32000, 4096

LAYER = """
  a{0} = RMSNormalization(x{0}, attention_norm{0})
  q{0} = MatMul(a{0}, wq{0})  k{0} = MatMul(a{0}, wk{0})  v{0} = MatMul(a{0}, wv{0})
  rq{0} = solder.FusedRotaryEmbedding<heads = {2}>(q{0}, cos, sin)
  rk{0} = solder.FusedRotaryEmbedding<heads = {2}>(k{0}, cos, sin)
  h{0} = solder.FusedAttention<heads = {2}, kv_heads = {2}, merges_heads = 1>(
    rq{0}, rk{0}, v{0}, mask)
  o{0} = MatMul(h{0}, wo{0})  y{0} = Add(x{0}, o{0})
  n{0} = RMSNormalization(y{0}, mlp_norm{0})
  g{0} = MatMul(n{0}, wgate{0})  u{0} = MatMul(n{0}, wup{0})
  s{0} = Sigmoid(g{0})  t{0} = Mul(g{0}, s{0})  m{0} = Mul(t{0}, u{0})
  d{0} = MatMul(m{0}, wdown{0})  x{1} = Add(y{0}, d{0})"""

model = onnx.parser.parse_model(f"""<ir_version: 11, opset_import: ["" : 23, "solder" : 1]>
llama (int64[B,{LENGTH}] ids, float[{LENGTH},{LENGTH}] mask, float[{LENGTH},{WIDTH // HEADS}] cos,
       float[{LENGTH},{WIDTH // HEADS}] sin) => (float[B,{LENGTH},{WORDS}] logits) {{
  x0 = Gather(embedding, ids)
  {"".join(LAYER.format(i, i + 1, HEADS) for i in range(LAYERS))}
  last = RMSNormalization(x{LAYERS}, norm)  logits = MatMul(last, head)
}}""")

weights = {"embedding": [WORDS, WIDTH], "norm": [WIDTH], "head": [WIDTH, WORDS]}
for i in range(LAYERS):
    weights |= {f"{name}{i}": [WIDTH] for name in ("attention_norm", "mlp_norm")}
    weights |= {f"{name}{i}": [WIDTH, WIDTH] for name in ("wq", "wk", "wv", "wo")}
    weights |= {f"{name}{i}": [WIDTH, HIDDEN] for name in ("wgate", "wup")}
    weights[f"wdown{i}"] = [HIDDEN, WIDTH]

with Path("llama-7b.weights").open("wb") as file:
    for name, sizes in weights.items():
        tensor = model.graph.initializer.add(name=name, dims=sizes, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        length = 4 * math.prod(sizes)
        for key, value in {"location": file.name, "offset": file.tell(), "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        file.seek(length, os.SEEK_CUR)
    file.truncate()
Path("llama-7b.onnx").write_bytes(model.SerializeToString())
