"""Check that each public header compiles on its own: headers.py COMPILER

Most of that time goes to the standard library, so headers share a run of the compiler where that
hides nothing: in a chain, each includes the one before it anyway.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

ROOMS = [room for top in ("ir", "kernels", "runtime") for room in Path(top).glob("*/include")]
FOLDERS = [*Path().glob("[!.]*/include"), *ROOMS]
HEADERS = {str(path.relative_to(top)): path for top in FOLDERS for path in top.rglob("*.h")}


@cache
def included_by(header: str) -> frozenset[str]:
    """The public headers that it includes, directly or not."""
    direct = re.findall(r'^#include "(solder/.*)"', HEADERS[header].read_text(), re.MULTILINE)
    return frozenset(direct).union(*map(included_by, HEADERS.keys() & direct))


def chains() -> list[list[str]]:
    found: list[list[str]] = []
    for header in sorted(HEADERS, key=lambda name: (len(included_by(name)), name)):
        fitting = [chain for chain in found if chain[-1] in included_by(header)]
        if fitting:
            fitting[-1].append(header)
        else:
            found.append([header])
    return found


def complaints(compiler: str, chain: list[str]) -> str:
    command = [compiler, "-std=c++20", "-fsyntax-only", f"-isystem{sys.prefix}/include"]
    command += [*(f"-I{folder}" for folder in FOLDERS), "-xc++", "-"]
    source = "".join(f'#include "{header}"\n' for header in chain)
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode != 0 else ""


def main() -> int:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = "".join(pool.map(partial(complaints, sys.argv[1]), chains()))
    print(found or f"headers: each of {len(HEADERS)} compiles on its own")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
