"""What `pip install` builds with. `./dev` fetches the compiler and the libraries."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from project import ROOT, STEM, metadata

_OF_THE_CALLERS_PYTHON = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    if sys.platform != "linux":
        sys.exit("Solder runs only on Linux")
    env = {name: value for name, value in os.environ.items() if name not in _OF_THE_CALLERS_PYTHON}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    kind = "abi3" if sys.version_info >= (3, 12) else "cp311"
    with TemporaryDirectory(dir=wheel_directory) as folder:
        subprocess.run(["bash", ROOT / "dev", "wheel", kind, folder], env=env, check=True)
        [wheel] = Path(folder).iterdir()
        return wheel.replace(Path(wheel_directory, wheel.name)).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    files = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    description = "\n".join([*metadata(), ""]).encode()
    entry = tarfile.TarInfo(f"{STEM}/PKG-INFO")
    entry.size = len(description)
    with tarfile.open(Path(sdist_directory, f"{STEM}.tar.gz"), "w:gz") as archive:
        archive.addfile(entry, io.BytesIO(description))
        for name in filter(None, files.split("\0")):
            archive.add(ROOT / name, f"{STEM}/{name}")
    return f"{STEM}.tar.gz"
