"""Make a folder of binaries run anywhere, by giving it the libraries of this environment.

CUDA's own libraries, MPI and the C library come from the host.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

PREFIX = Path(sys.prefix).resolve()
JUDGE, ONNXRUNTIME = "lib/solder-judge", "libonnxruntime.so.1"


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed: {done.stdout}{done.stderr}")
    return done.stdout


def libraries_of(binary: Path) -> dict[str, Path]:
    """By the name that the loader asks for."""
    if binary.name == "libsolder_mpi.so":
        return {}  # It must use the library that the host's mpirun belongs to.
    found = re.findall(r"(\S+) => (/\S+)", output_of("ldd", binary))
    paths = {name: Path(path).resolve() for name, path in found}
    return {name: path for name, path in paths.items() if path.is_relative_to(PREFIX)}


def add_licences(top: Path, libraries: Iterable[Path]) -> None:
    wanted = {str(path.relative_to(PREFIX)) for path in libraries}
    lines = []
    for record in sorted(PREFIX.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if wanted.isdisjoint(package["files"]):
            continue
        lines.append(f"{package['name']} {package['version']}: {package['license']}\n")
        texts = Path(package["extracted_package_dir"], "info/licenses")
        if texts.exists():
            shutil.copytree(texts, top / "licenses" / package["name"])
    (top / "licenses").mkdir(exist_ok=True)
    (top / "licenses/README").write_text(
        "The libraries in lib/ that are not Solder's:\n" + "".join(lines)
    )


def extent_of(file: Path, section: str) -> tuple[int, int]:
    """Where it starts and ends. Both are 0 if the file has no such section."""
    row = re.search(
        rf"{re.escape(section)} +\w+ +\w+ (\w+) (\w+)", output_of("readelf", "-SW", file)
    )
    start, size = (int(number, 16) for number in row.groups()) if row else (0, 0)
    return start, start + size


def unshare_symbols(file: Path) -> None:
    """The loader keeps one of each "unique" symbol in a process, even across unrelated libraries.

    Two copies of libstdc++ or Protobuf crash if they share those, so this makes them weak.
    """
    unique, weak, entry_size, binding_offset = 10, 2, 24, 4
    start, end = extent_of(file, ".dynsym")
    data = bytearray(file.read_bytes())
    for at in range(start + binding_offset, end, entry_size):
        if data[at] >> 4 == unique:
            data[at] = weak << 4 | data[at] & 0xF
    file.write_bytes(data)


def rename_runtime_versions(file: Path) -> None:
    """Makes the C++ runtime's symbols come from the private copy alone.

    Under their usual version names, some would come from a copy that PyTorch has loaded.
    """
    start, end = extent_of(file, ".dynstr")
    data = bytearray(file.read_bytes())
    names = bytes(data[start:end])
    data[start:end] = re.sub(rb"\0(GLIBCXX|CXXABI|GCC)_", lambda x: x[0].lower(), names)
    file.write_bytes(data)


def relocate(
    top: Path, binaries: list[Path], *, loaded: Iterable[str] = (), private_names: bool = False
) -> None:
    """Copies what `binaries`, which are inside `top`, link or have `loaded` into its lib/.

    With `private_names`, the copies cannot be mistaken for others of the same name in a process.
    """
    libraries = {name: (PREFIX / "lib" / name).resolve() for name in loaded}
    for binary in [*binaries, *libraries.values()]:
        libraries |= libraries_of(binary)
    names = {
        name: name.replace(".so", "-solder.so") if private_names else name for name in libraries
    }
    for binary in binaries:
        output_of("strip", binary)
    copies = [
        Path(shutil.copy(path, top / "lib" / names[name])) for name, path in libraries.items()
    ]
    for copy in copies:
        output_of("strip", "--strip-debug", copy)
        if private_names:
            output_of("patchelf", "--set-soname", copy.name, copy)
    for file in binaries + copies:
        if private_names:
            unshare_symbols(file)
            rename_runtime_versions(file)
            output_of(
                "patchelf",
                *(word for pair in names.items() for word in ("--replace-needed", *pair)),
                file,
            )
        output_of(
            "patchelf",
            "--force-rpath",
            "--set-rpath",
            f"$ORIGIN/{os.path.relpath(top / 'lib', file.parent)}",
            file,
        )
    add_licences(top, libraries.values())
