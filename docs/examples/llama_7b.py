"""Write llama-7b.onnx, to plan with. Its weights are a hole in a file, which takes no disk."""

import math
from pathlib import Path

import onnx
import onnx.parser

LAYERS, WIDTH, HEADS, HIDDEN, WORDS, POSITIONS = 32, 4096, 32, 11008, 32000, 4096

LAYER = """
  a{0} = RMSNormalization(x{0}, attention_norm{0})
  q{0} = MatMul(a{0}, wq{0})  k{0} = MatMul(a{0}, wk{0})  v{0} = MatMul(a{0}, wv{0})
  rq{0} = RotaryEmbedding<num_heads = {2}>(q{0}, cos, sin, positions)
  rk{0} = RotaryEmbedding<num_heads = {2}>(k{0}, cos, sin, positions)
  h{0} = Attention<is_causal = 1, q_num_heads = {2}, kv_num_heads = {2}>(rq{0}, rk{0}, v{0})
  o{0} = MatMul(h{0}, wo{0})  y{0} = Add(x{0}, o{0})
  n{0} = RMSNormalization(y{0}, mlp_norm{0})
  g{0} = MatMul(n{0}, wgate{0})  u{0} = MatMul(n{0}, wup{0})
  s{0} = Sigmoid(g{0})  t{0} = Mul(g{0}, s{0})  m{0} = Mul(t{0}, u{0})
  d{0} = MatMul(m{0}, wdown{0})  x{1} = Add(y{0}, d{0})"""

model = onnx.parser.parse_model(f"""<ir_version: 11, opset_import: ["" : 23]>
llama (int64[B,S] ids, int64[B,S] positions) => (float[B,S,{WORDS}] logits) {{
  x0 = Gather(embedding, ids)
  {"".join(LAYER.format(i, i + 1, HEADS) for i in range(LAYERS))}
  last = RMSNormalization(x{LAYERS}, norm)  logits = MatMul(last, head)
}}""")

weights = {"embedding": [WORDS, WIDTH], "norm": [WIDTH], "head": [WIDTH, WORDS]}
weights |= {name: [POSITIONS, WIDTH // HEADS // 2] for name in ("cos", "sin")}
for i in range(LAYERS):
    weights |= {f"{name}{i}": [WIDTH] for name in ("attention_norm", "mlp_norm")}
    weights |= {f"{name}{i}": [WIDTH, WIDTH] for name in ("wq", "wk", "wv", "wo")}
    weights |= {f"{name}{i}": [WIDTH, HIDDEN] for name in ("wgate", "wup")}
    weights[f"wdown{i}"] = [HIDDEN, WIDTH]

offset = 0
for name, sizes in weights.items():
    tensor = model.graph.initializer.add(name=name, dims=sizes, data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    place = {"location": "llama-7b.weights", "offset": offset, "length": 4 * math.prod(sizes)}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    offset += 4 * math.prod(sizes)

with Path("llama-7b.weights").open("wb") as file:
    file.truncate(offset)
Path("llama-7b.onnx").write_bytes(model.SerializeToString())
