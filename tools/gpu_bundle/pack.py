"""Pack what a GPU host needs into one relocatable archive: pack.py BUILD_FOLDER ARCHIVE

The archive has the binaries and the libraries that they take from this environment. CUDA's own
libraries and the C library come from the host.
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARIES = [
    "bin/solder",
    "bin/solder_tests",
    "lib/libsolder_cuda.so",
    "lib/libsolder_cuda_emulated.so",
]
MOST_BYTES = 60 << 20


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def libraries_of(binary: Path) -> dict[str, Path]:
    """By the name that the loader asks for."""
    found = re.findall(r"(\S+) => (/\S+)", output_of("ldd", binary))
    prefix = Path(sys.prefix).resolve()
    return {name: Path(path) for name, path in found if Path(path).resolve().is_relative_to(prefix)}


def lay_out(build: Path, top: Path) -> None:
    files = {name: build / name for name in BINARIES}
    for binary in list(files.values()):
        if not binary.exists():
            sys.exit(f"{binary} was not built; the bundle needs the CUDA toolkit")
        files |= {f"lib/{name}": path for name, path in libraries_of(binary).items()}
    for name, source in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, top / name)
        if name in BINARIES:
            output_of("strip", top / name)
        else:
            output_of("strip", "--strip-debug", top / name)
        output_of("patchelf", "--set-rpath", "$ORIGIN/../lib", top / name)
    (top / "tests/cases").mkdir(parents=True)
    shutil.copy(ROOT / "tests/cases/ops.txt", top / "tests/cases")
    for script in ("run.py", "torch_step.py"):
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
