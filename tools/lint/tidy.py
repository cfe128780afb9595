"""Run clang-tidy on every C++ source that a build compiles: tidy.py BUILD_FOLDER

A source is skipped if it passed before with the same flags, headers and configuration.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GCC_ONLY = ("-fsanitize-sections=", "--param=")


def command_of(entry: dict[str, str]) -> list[str]:
    """The compiler and its flags."""
    words = shlex.split(entry["command"])
    return words[: words.index("-o")]


def fingerprint(entry: dict[str, str]) -> str:
    """A hash of all that clang-tidy's verdict on one source depends on."""
    words = [*command_of(entry), entry["file"]]
    listing = subprocess.run(
        [*words, "-MM"], cwd=entry["directory"], capture_output=True, text=True, check=True
    )
    digest = hashlib.sha256(entry["command"].encode() + Path(".clang-tidy").read_bytes())
    for name in shlex.split(listing.stdout.replace("\\\n", " "))[1:]:
        digest.update(Path(entry["directory"], name).read_bytes())
    return digest.hexdigest()


def complaints(build: Path, entry: dict[str, str]) -> str:
    stamp = build / "tidy-passed" / fingerprint(entry)
    if stamp.exists():
        return ""
    compiler, *flags = [word for word in command_of(entry) if not word.startswith(GCC_ONLY)]
    # CMake leaves out the headers that the environment's GCC finds unasked.
    found = subprocess.check_output([compiler, "-print-file-name=include"], text=True).strip()
    flags += [f"-isystem{sys.prefix}/include", f"-idirafter{found}"]
    flags += [f"--gcc-install-dir={Path(found).parent}"]
    command = ["clang-tidy", "--quiet", entry["file"], "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        return done.stdout + done.stderr
    stamp.parent.mkdir(exist_ok=True)
    stamp.touch()
    return ""


def main() -> int:
    build = Path(sys.argv[1])
    entries = json.loads((build / "compile_commands.json").read_text())
    # The kernels that nvcc compiles are checked where the emulator compiles them as C++.
    entries = [entry for entry in entries if "nvcc" not in entry["command"]]
    entries = [entry for entry in entries if not Path(entry["file"]).is_relative_to(sys.prefix)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = [text for text in pool.map(lambda e: complaints(build, e), entries) if text]
    print("".join(found), end="")
    print(f"clang-tidy: {len(entries) - len(found)} of {len(entries)} sources are clean")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
