"""Runs this folder's tests, and so their servers, in a network that has only loopback."""

import subprocess
import sys
from pathlib import Path

from tests.support.namespaces import sealed

command = [sys.executable, "-m", "pytest", str(Path(__file__).parent), *sys.argv[1:]]
sys.exit(subprocess.run(sealed(command)).returncode)
