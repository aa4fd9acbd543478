"""Runs the benchmark with loopback as its only network, since some rivals listen everywhere."""

from __future__ import annotations

import socket
import subprocess
import tempfile

_UNSHARE = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
# The shell stays as process 1, to reap what a launcher leaves behind.
_SCRIPT = 'ip link set lo up && mount --bind "$0" /etc/hosts && "$@"; exit $?'


def obstacle() -> str | None:
    """Why no namespace can be made, if none can."""
    try:
        if run(["true"]) == 0:
            return None
    except OSError:
        pass
    return "it needs a network namespace, which takes root, `unshare` and `ip`"


def run(command: list[str]) -> int:
    with tempfile.NamedTemporaryFile("w") as names:
        # There is no name server to ask, and torch looks its peers up in their IPv6 form.
        print(f"127.0.0.1 localhost {socket.gethostname()}", file=names)
        print("::ffff:127.0.0.1 mapped-loopback", file=names, flush=True)
        return subprocess.call([*_UNSHARE, "sh", "-c", _SCRIPT, names.name, *command])
