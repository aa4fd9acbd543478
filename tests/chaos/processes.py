"""The processes of a round: workers that hold ranks, and the standalone server."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import time

from stateless_pg import RendezvousServer
from tests.chaos.seat import Leaving, Seat
from tests.support import HOST, holdings
from tests.support.groups import status, store_of

#: How long threads and sockets that were told to end may take to do so.
_SETTLE_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1


def die_with_parent():
    """So that no process is left stopped, however the run ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main(body, log, *args):
    die_with_parent()
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.stderr = sys.__stderr__
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)
    body(*args)


def serve(pipe, port, resume_within):
    """It may be a successor, which is forked ahead of its time."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if pipe.recv() != "start":
        return
    with RendezvousServer(HOST, port, resume_within=resume_within) as server:
        store, before = store_of(server), holdings()

        def leftovers():
            held = _excess(before) | {"keys": store.num_keys()}
            return {kind: count for kind, count in held.items() if count} or status(server.address)

        pipe.send(server.address)
        if pipe.recv() == "census":
            pipe.send(_settled(leftovers))


def work(*args):
    Worker(*args).run()


class Worker:
    def __init__(self, pipe, number, plan, addresses, journal):
        self.number = number
        self.plan = plan
        self.addresses = addresses
        self.journal = journal
        self._pipe = pipe
        self._threads = []
        self._errors = []
        self._exiting = False
        self._in_call = False
        self._interrupted = False

    def run(self):
        signal.signal(signal.SIGINT, self._on_interrupt)
        threading.excepthook = self._on_thread_error
        before = holdings()
        self._pipe.send("ready")
        self._pipe.recv()
        for number, group in enumerate(self.plan.groups):
            if self.number in group.processes and number != self.plan.mains[self.number]:
                self.start(threading.Thread(target=Seat(self, number).run))
        try:
            self._main_seat = Seat(self, self.plan.mains[self.number])  # keeps its groups open
            self._main_seat.run()
        except Leaving:
            self._exiting, now = True, time.monotonic()
            self.journal.blow("exit", self.number, now, now)
            return
        for thread in self._threads:
            thread.join()
        self._pipe.send("done")
        self._pipe.recv()
        gc.collect()
        self._pipe.send(_settled(lambda: _excess(before)))
        sys.exit(bool(self._errors))

    def start(self, thread):
        thread.daemon = True
        thread.start()
        self._threads.append(thread)

    def cue(self, fault):
        self._pipe.send(fault)

    def summon_newcomers(self):
        (self.journal.folder / "summoned").touch()

    def await_summons(self):
        """False if the members have finished without coming to their `grow`."""
        while not (self.journal.folder / "dismissed").exists():
            if (self.journal.folder / "summoned").exists():
                return True
            time.sleep(0.005)
        return False

    def stop_if_exiting(self):
        if self._exiting:
            threading.Event().wait()

    def interruptibly(self, action, options, returned):
        """Ctrl-C is held back outside the package's calls, where it would only test the harness."""
        if threading.current_thread() is not threading.main_thread():
            returned.append(action(**options))
            return
        try:
            self._in_call = True
            if self._interrupted:
                self._interrupted = False
                raise KeyboardInterrupt
            returned.append(action(**options))
        finally:
            self._in_call = False

    def _on_interrupt(self, number, frame):
        if self._in_call:
            self._in_call = False
            raise KeyboardInterrupt
        self._interrupted = True

    def _on_thread_error(self, details):
        self._errors.append(details.exc_type)
        threading.__excepthook__(details)


def _excess(before):
    held = holdings()
    # A listed limit: Ctrl-C in Thread.start can leave an entry for a thread that never ran.
    held["python threads"] -= sum(thread.ident is None for thread in threading.enumerate())
    return {kind: n - before[kind] for kind, n in held.items() if n > before[kind]}


def _settled(leftovers):
    until = time.monotonic() + _SETTLE_SECONDS
    while (found := leftovers()) and time.monotonic() < until:
        time.sleep(0.02)
    if found:
        faulthandler.dump_traceback(2)
    return found
