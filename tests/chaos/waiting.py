"""The ways in which a rank waits for the calls that it has made with `async_op=True`."""

import asyncio
import random
import threading

from stateless_pg import GroupTimeoutError


def _at_once(work):
    return work.wait()


def _a_little_at_a_time(work):
    seconds = 0.0005
    while True:
        try:
            return work.wait(seconds)
        except GroupTimeoutError as error:
            if "wait for it again" not in str(error):
                raise
        seconds *= 2


def _in_an_event_loop(work):
    """Not on the main thread, where Ctrl-C would test asyncio."""

    async def awaited():
        return await work

    on_main = threading.current_thread() is threading.main_thread()
    return work.wait() if on_main else asyncio.run(awaited())


class Waiter:
    def __init__(self, seed):
        self._rng = random.Random(seed)

    def one(self, work):
        return self._rng.choice((_at_once, _at_once, _a_little_at_a_time, _in_an_event_loop))(work)

    def all(self, works):
        """Their results, which it waits for in any order."""
        order = self._rng.sample(range(len(works)), len(works))
        results = {index: self.one(works[index]) for index in order}
        return [results[index] for index in range(len(works))]


class Asynchronous:
    """A group or communicator whose calls return a `Work`, or with a `waiter`, its result."""

    def __init__(self, handle, waiter=None):
        self._handle, self._waiter = handle, waiter

    def __getattr__(self, name):
        def call(*arguments, **options):
            work = getattr(self._handle, name)(*arguments, **options, async_op=True)
            return self._waiter.one(work) if self._waiter else work

        return call
