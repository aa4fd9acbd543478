"""Runs tests in a Ray driver that is sealed off from the network, one process for all of them.

    @on_ray
    def test_something(cluster): ...

pytest's process never starts Ray. It sends the test's name to the driver, where `cluster` is a
`driver.Cluster`, and gets back the traceback, if there is one.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from pathlib import Path

import pytest

from tests.support.namespaces import sealed

ROOT = Path(__file__).parents[3]
SECONDS = 100


def on_ray(test):
    @functools.wraps(test)
    def send(cluster, **parameters):
        cluster.run(test.__module__, test.__name__, parameters)

    return send


def _environment(home):
    dropped = ("RAY_", "STATELESS_PG_", "PYTEST_")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(dropped) and not name.lower().endswith("_proxy")
    }
    # Even with its statistics off, Ray asks the clouds' metadata services unless this file exists.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return kept | {
        "HOME": home,
        "TMPDIR": home,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), kept.get("PYTHONPATH")])),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "RAY_worker_niceness": "0",  # at Ray's default of 15, other tests would starve the actors
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_AUTO_CONNECT": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it aims a socket outward to find its address
    }


class Driver:
    """Starts with the first test, and again after one that failed, so failures do not spread."""

    def __init__(self, *arguments, seconds=SECONDS):
        self._command = sealed([sys.executable, "-m", "tests.integrations.ray.driver", *arguments])
        self._seconds = seconds
        self._running = None

    def run(self, *test):
        if self._running is None:
            self._start()
        try:
            self._pipe.send(test)
            problem = self._pipe.recv() if self._pipe.poll(self._seconds) else "it timed out"
        except (EOFError, OSError):
            problem = "the driver died"
        except BaseException:
            self.close()
            raise
        if problem:
            print(self._log.read_text(errors="replace")[-8000:])
            self.close()
            pytest.fail(problem, pytrace=False)

    def close(self):
        if self._running:
            self._running.close()
            self._running = None

    def _start(self):
        self._running = cleanup = contextlib.ExitStack()
        # Not under pytest's own folder: the paths of Ray's sockets must be short.
        home = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="r", dir="/tmp"))
        self._log = Path(home, "driver.log")
        self._pipe, theirs = Pipe()
        with theirs, self._log.open("w") as log:
            process = subprocess.Popen(
                [*self._command, str(theirs.fileno())],
                cwd=home,
                env=_environment(home),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        cleanup.callback(_end, process)
        cleanup.callback(self._pipe.close)


def _end(process):
    """The driver exits when its pipe closes, and the kernel then kills all in its namespace."""
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
