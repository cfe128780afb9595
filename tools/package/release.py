"""Pack relocatable packages: release.py BUILD_FOLDER OUTPUT_FOLDER [KIND...]

The kinds are archive, and the wheels cp311 and abi3. By default it packs all three.
"""

import platform
import shutil
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

from project import PROJECT, ROOT, STEM, metadata
from relocate import JUDGE, ONNXRUNTIME, output_of, relocate

PLATFORM = f"manylinux_2_28_{platform.machine()}"  # As the sysroot in environment.yml.
WHEEL_TAGS = {"cp311": "cp311-cp311", "abi3": "cp312-abi3"}
FROM_THE_HOST = ("libcublasLt.so.*", "libmpi.so.*")
# Where the packages of `solder[cuda]` put their libraries, from the wheel's own.
NVIDIA_FOLDERS = (
    "$ORIGIN/../../nvidia/cu13/lib",
    "$ORIGIN/../../nvidia/cudnn/lib",
    "$ORIGIN/../../nvidia/nccl/lib",
)


def binaries_in(top: Path) -> list[Path]:
    return [*top.glob("bin/*"), top / JUDGE, *top.glob("**/*.so")]


def pack_archive(build: Path, scratch: Path) -> Path:
    top = scratch / f"{STEM}-linux-{platform.machine()}"
    output_of("cmake", "--install", build, "--prefix", top)
    relocate(top, binaries_in(top), loaded=[ONNXRUNTIME])
    archive = scratch / f"{top.name}.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=4) as tar:
        tar.add(top, top.name)
    return archive


def describe_wheel(folder: Path, tag: str) -> None:
    scripts = [f"{name} = {function}" for name, function in PROJECT["scripts"].items()]
    files = {
        "METADATA": metadata(),
        "WHEEL": [
            "Wheel-Version: 1.0",
            "Generator: solder",
            "Root-Is-Purelib: false",
            f"Tag: {tag}",
        ],
        "entry_points.txt": ["[console_scripts]", *scripts],
    }
    folder.mkdir()
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")


def pack_wheel(kind: str, build: Path, scratch: Path) -> Path:
    """auditwheel only checks and tags it: it would leave out libstdc++, which may be too old."""
    top = scratch / "wheel/solder"
    shutil.copytree(ROOT / "tools/python/solder", top, ignore=shutil.ignore_patterns("__pycache__"))
    for component in ("runtime", kind):
        output_of("cmake", "--install", build, "--prefix", top, "--component", component)
    if not any(top.glob("_core.*.so")):
        sys.exit(f"{build} has no Python module for {kind}")
    relocate(top, binaries_in(top), private_names=True)
    for back_end in top.glob("lib/libsolder_cuda.so"):
        folders = ":".join(["$ORIGIN", *NVIDIA_FOLDERS])
        output_of("patchelf", "--force-rpath", "--set-rpath", folders, back_end)
    tag = f"{WHEEL_TAGS[kind]}-linux_{platform.machine()}"
    describe_wheel(top.with_name(f"{STEM}.dist-info"), tag)
    output_of(sys.executable, "-m", "wheel", "pack", top.parent, "--dest-dir", scratch)
    audit = [sys.executable, "-m", "auditwheel", "repair", "--plat", PLATFORM, "--only-plat"]
    audit += [f"--exclude={library}" for library in FROM_THE_HOST]
    output_of(*audit, "--wheel-dir", scratch, scratch / f"{STEM}-{tag}.whl")
    return scratch / f"{STEM}-{WHEEL_TAGS[kind]}-{PLATFORM}.whl"


def main() -> None:
    build, output, *kinds = sys.argv[1:]
    packers = {"archive": pack_archive} | {kind: partial(pack_wheel, kind) for kind in WHEEL_TAGS}
    Path(output).mkdir(parents=True, exist_ok=True)
    for kind in kinds or packers:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(shutil.copy(packers[kind](Path(build), Path(scratch)), output))
        print(f"wrote {file} ({file.stat().st_size / 2**20:.1f} MiB)")


if __name__ == "__main__":
    main()
