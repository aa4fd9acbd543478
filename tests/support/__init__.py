"""Real processes for tests in which ranks are killed, frozen or left to exit on their own."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from typing import NamedTuple

import torch

DEADLINE = 30
HOST = "127.0.0.1"


class Caught(NamedTuple):
    error: BaseException
    began: float
    ended: float  # time.monotonic() is one clock for all the processes of a host

    @property
    def seconds(self):
        return self.ended - self.began


def caught(function, *args, **kwargs):
    """The exception that the call must raise, and when."""
    began = time.monotonic()
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        return Caught(error, began, time.monotonic())
    raise AssertionError(f"{function} returned {result!r}, but should have raised")


def eventually(condition, seconds=10):
    until = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < until, f"{condition} was still false after {seconds} s"
        time.sleep(0.005)
    return value


def holdings():
    """What this process holds, to compare before and after."""
    with open("/proc/self/maps") as maps:
        shared = sum("memfd:" in line for line in maps)
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "python threads": threading.active_count(),
        "shared mappings": shared,
    }


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _child_main(pipe, function, args):
    global _to_parent
    _to_parent = pipe
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    try:
        outcome = "value", function(*args)
    except BaseException:
        outcome = "error", traceback.format_exc()
    pipe.send_bytes(pickle.dumps(outcome))


def tell(value=None):
    """In a child: give the parent's next `hear()` a value."""
    _to_parent.send_bytes(pickle.dumps(("value", value)))


def await_parent():
    """In a child: wait for the parent's `resume()`."""
    assert _to_parent.poll(DEADLINE), "the parent never resumed this child"
    return _to_parent.recv()


class Child:
    def __init__(self, function, args, start_method):
        context = multiprocessing.get_context(start_method)
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_child_main, args=(theirs, function, args))
        self.process.start()
        theirs.close()
        self.pid = self.process.pid

    def hear(self, seconds=DEADLINE):
        """The next value that it gave to `tell`, or in the end what it returned."""
        assert self._pipe.poll(seconds), f"process {self.pid} said nothing in {seconds} s"
        kind, value = pickle.loads(self._pipe.recv_bytes())
        assert kind == "value", value
        return value

    def result(self, seconds=DEADLINE):
        """What it returned. It must then exit normally."""
        value = self.hear(seconds)
        eventually(lambda: self.process.exitcode is not None, seconds)
        assert self.process.exitcode == 0
        return value

    def resume(self, value=None):
        self._pipe.send(value)

    def signal(self, number):
        """Returns when it was sent."""
        now = time.monotonic()
        os.kill(self.pid, number)
        return now

    def kill(self):
        return self.signal(signal.SIGKILL)

    def end(self):
        self.process.kill()
        self.process.join()
        self.process.close()
        self._pipe.close()


class Crowd(contextlib.ExitStack):
    """Starts children, and ends them when it is left."""

    def start(self, function, *args, start_method="fork"):
        child = Child(function, args, start_method)
        self.callback(child.end)
        return child

    def ranks(self, function, count, *args, start_method="fork"):
        """`function(rank, *args)` for each rank."""
        return [self.start(function, r, *args, start_method=start_method) for r in range(count)]


def results(children, seconds=DEADLINE):
    return [child.result(seconds) for child in children]
