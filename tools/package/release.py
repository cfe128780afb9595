"""Pack a relocatable archive and a self-contained wheel: release.py BUILD_FOLDER OUTPUT_FOLDER"""

import platform
import shutil
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from relocate import JUDGE, ONNXRUNTIME, output_of, relocate

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
STEM = f"{PROJECT['name']}-{PROJECT['version']}"


def binaries_in(top: Path) -> list[Path]:
    return [*top.glob("bin/*"), top / JUDGE, *top.glob("**/*.so")]


def pack_archive(build: Path, scratch: Path, output: Path) -> Path:
    top = scratch / f"{STEM}-linux-{platform.machine()}"
    output_of("cmake", "--install", build, "--prefix", top)
    relocate(top, binaries_in(top), loaded=[ONNXRUNTIME])
    archive = output / f"{top.name}.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=4) as tar:
        tar.add(top, top.name)
    return archive


def describe_wheel(folder: Path, tag: str) -> None:
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {PROJECT['name']}",
        f"Version: {PROJECT['version']}",
    ]
    metadata += [
        f"Summary: {PROJECT['description']}",
        f"Requires-Python: {PROJECT['requires-python']}",
    ]
    metadata += [f"Requires-Dist: {needed}" for needed in PROJECT["dependencies"]]
    scripts = [f"{name} = {function}" for name, function in PROJECT["scripts"].items()]
    files = {
        "METADATA": metadata,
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


def pack_wheel(build: Path, scratch: Path, output: Path) -> Path:
    """auditwheel would leave out libstdc++, and the system's may be too old."""
    top = scratch / "wheel/solder"
    shutil.copytree(ROOT / "tools/python/solder", top, ignore=shutil.ignore_patterns("__pycache__"))
    for component in ("runtime", "python"):
        output_of("cmake", "--install", build, "--prefix", top, "--component", component)
    relocate(top, binaries_in(top), private_names=True)
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    tag = f"{python}-{python}-linux_{platform.machine()}"
    describe_wheel(top.with_name(f"{STEM}.dist-info"), tag)
    output_of(sys.executable, "-m", "wheel", "pack", top.parent, "--dest-dir", output)
    return output / f"{STEM}-{tag}.whl"


def main() -> None:
    build, output = map(Path, sys.argv[1:])
    output.mkdir(parents=True, exist_ok=True)
    for pack in (pack_archive, pack_wheel):
        with tempfile.TemporaryDirectory() as scratch:
            file = pack(build, Path(scratch), output)
        print(f"wrote {file} ({file.stat().st_size / 2**20:.1f} MiB)")


if __name__ == "__main__":
    main()
