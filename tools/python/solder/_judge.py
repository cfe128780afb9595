"""Finding the ONNX Runtime that verifies."""

import importlib.util
import os
from pathlib import Path


def choose_onnxruntime() -> None:
    """Names the library of the `onnxruntime` package, unless the user has named another."""
    package = importlib.util.find_spec("onnxruntime")
    for folder in (package and package.submodule_search_locations) or ():
        for library in Path(folder).glob("capi/libonnxruntime.so.*"):
            os.environ.setdefault("SOLDER_ONNXRUNTIME", str(library))
