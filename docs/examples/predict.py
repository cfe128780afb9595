"""predict.py model.onnxtxt"""

import sys

import numpy as np
import solder

fused = solder.optimize(sys.argv[1])
outputs = solder.Predictor(fused).run({"x": np.array([[0.5, 1]], np.float32)})
print(*outputs["y"][0])
