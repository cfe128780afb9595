"""Pack what a GPU host needs into one relocatable archive: gpu_bundle.py BUILD_FOLDER ARCHIVE"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from relocate import JUDGE, ONNXRUNTIME, relocate

ROOT = Path(__file__).resolve().parents[2]
BINARIES = [
    "bin/solder",
    "bin/solder_tests",
    JUDGE,
    "lib/libsolder.so",
    "lib/libsolder_cuda.so",
    "lib/libsolder_cuda_emulated.so",
]
MOST_BYTES = 60 << 20


def lay_out(build: Path, top: Path) -> None:
    for name in BINARIES:
        if not (build / name).exists():
            sys.exit(f"{build / name} was not built; the bundle needs the CUDA toolkit")
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build / name, top / name)
    relocate(top, [top / name for name in BINARIES], loaded=[ONNXRUNTIME])
    (top / "tests/cases").mkdir(parents=True)
    shutil.copy(ROOT / "tests/cases/ops.txt", top / "tests/cases")
    for script in ("run.py", "whole_models.py", "cudnn_attention.py"):
        shutil.copy(ROOT / "tools/gpu_bundle" / script, top)


def main() -> None:
    build, archive = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder, "solder-gpu")
        lay_out(build, top)
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            tar.add(top, top.name)
    size = archive.stat().st_size
    print(f"wrote {archive} ({size / 2**20:.1f} MiB)")
    if size > MOST_BYTES:
        sys.exit(f"that is more than {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
