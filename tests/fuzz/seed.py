"""Write a first corpus and a dictionary for each fuzz target: seed.py FOLDER"""

import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

ROOT = Path(__file__).resolve().parents[2]
HEAD = '<ir_version: 10, opset_import: ["" : 20, "solder" : 1]> '


def texts():
    for path in sorted(ROOT.glob("tests/cases/hazards/*/model.onnxtxt")):
        yield re.sub(r"(?m)^#.*\n", "", path.read_text())
    for line in (ROOT / "tests/cases/ops.txt").read_text().replace("$", "float").splitlines():
        if line and not line.startswith("#"):
            inputs, nodes, constants = f"{line}||".split("|")[:3]
            yield f"{HEAD}g ({inputs}) => (y) <{constants}> {{ {nodes} }}"
    yield HEAD + 'g (float[2] x) => (y) { y = Neg(x) }\n#! node "y" doc_string: "a"\n'


def main():
    top = Path(sys.argv[1])
    for target in ("model", "text", "rules", "arrays"):
        (top / target).mkdir(parents=True, exist_ok=True)
    for i, text in enumerate(texts()):
        (top / f"text/{i}").write_text(text, encoding="utf-16" if i == 0 else "utf-8")
        model = onnx.parser.parse_model(text)
        for tensor in model.graph.initializer[: i % 9 == 0]:
            tensor.data_location = tensor.EXTERNAL
            for key, value in [("location", "w"), ("offset", "4")]:
                tensor.external_data.add(key=key, value=value)
        if i % 7 == 0:
            model.opset_import[0].version = 11
        (top / f"model/{i}").write_bytes(model.SerializeToString())
    (top / "rules/0").write_bytes((ROOT / "docs/examples/sigmoid.rules").read_bytes())
    (top / "rules/1").write_text(
        "f (x, w) => (y) { y = MatMul(x, w) } g (x, w) => (y) { y = Gemm(x, w) }"
    )
    x = np.arange(6).reshape(2, 3)
    np.save(top / "arrays/0", np.asfortranarray(x.astype(">f4")))
    np.savez(top / "arrays/1", x=x, y=x > 2)
    np.savez_compressed(top / "arrays/2", x=x)
    words = {word for text in texts() for word in re.findall(r"[A-Za-z_]{3,}", text)}
    words |= {schema.name for schema in onnx.defs.get_all_schemas()}
    (top / "words").write_text("".join(f'"{word}"\n' for word in sorted(words)))


if __name__ == "__main__":
    main()
