"""Installs the committed tree from an sdist, a wheel and a git URL, and runs each outside it.

python -m tests.installs --python python3.13 torch==2.14.1
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
_MINUTES = 60

# With a CUDA build of torch, only one libnccl may be mapped, and it must be the one that we chose.
_PROBE = """
import importlib.metadata as metadata, os, platform, sys, torch, stateless_pg
from stateless_pg._comm import trampoline
assert stateless_pg.__file__.startswith(sys.prefix), stateless_pg.__file__
assert trampoline, "the compiled shortcut did not load"
names = ("torch", "numpy", "msgpack", "nvidia-ml-py", "tqdm")
print("Python", platform.python_version(), *(f"{n} {metadata.version(n)}" for n in names))
if torch.version.cuda:
    def mapped():
        with open("/proc/self/maps") as maps:
            return {os.path.realpath(line.split()[-1]) for line in maps if "/libnccl" in line}
    torchs = mapped()
    library = stateless_pg.NCCLLibrary()
    assert torchs == mapped() == {os.path.realpath(library.path)}, (torchs, library)
    print(library)
"""


def run(*command, folder):
    done = subprocess.run(
        command, cwd=folder, text=True, capture_output=True, timeout=30 * _MINUTES
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.installs", description=__doc__)
    parser.add_argument("pins", nargs="*", help="requirements, such as torch==2.8.0")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--venv", type=Path, help="an environment to make or reuse, and keep")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv = (options.venv or folder / "venv").absolute()
        if not venv.exists():
            run(options.python, "-m", "venv", venv, folder=folder)
        run("git", "clone", "--quiet", ROOT, "clone", folder=folder)
        # It builds the wheel from the sdist, and with this interpreter: one wheel serves all.
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", folder=folder)
        sources = {
            "sdist": next(folder.glob("dist/*.tar.gz")),
            "wheel": next(folder.glob("dist/*.whl")),
            "git URL": f"git+{(folder / 'clone').as_uri()}",
        }
        pip = venv / "bin/python", "-m", "pip"
        for kind, source in sources.items():
            run(*pip, "uninstall", "--yes", "stateless-pg", folder=folder)
            run(*pip, "install", source, *options.pins, folder=folder)
            last_line = run(venv / "bin/stateless-pg", "demo", folder=folder).splitlines()[-1]
            print(f"{kind}: {last_line}")
            print(run(venv / "bin/python", "-c", _PROBE, folder=folder), flush=True)


if __name__ == "__main__":
    main()
