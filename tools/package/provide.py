"""Install from conda-forge with no conda tool: provide.py PREFIX FILE...

Afterwards PREFIX has what those environment files list.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler
import yaml


async def install(prefix: Path, specs: list[str]) -> None:
    present = [rattler.PrefixRecord.from_path(path) for path in prefix.glob("conda-meta/*.json")]
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        locked_packages=present,
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, show_progress=False)


def main() -> None:
    prefix, *files = map(Path, sys.argv[1:])
    wanted = [entry for file in files for entry in yaml.safe_load(file.read_text())["dependencies"]]
    asyncio.run(install(prefix, [entry for entry in wanted if isinstance(entry, str)]))
    if from_pip := [name for entry in wanted if isinstance(entry, dict) for name in entry["pip"]]:
        subprocess.run([prefix / "bin/python", "-m", "pip", "install", "-q", *from_pip], check=True)


if __name__ == "__main__":
    main()
