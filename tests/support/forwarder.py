"""A port mapping, or a tunnel, whose connections can be made to stall."""

import asyncio
import contextlib
import itertools
import math

from tests import support


def forward(outside, inside):
    """In a child: pass each connection on. It tells once it listens, and after each `resume`.

    `resume({n: count})` lets only that many more bytes back on the n-th connection, from 0.
    """
    allowed, numbers = {}, itertools.count()

    def obey():
        allowed.clear()
        allowed.update(support.await_parent())
        support.tell()

    async def copy(reader, writer, number=None):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 18):
                while len(data) > (count := allowed.get(number, math.inf)):
                    writer.write(data[:count])
                    data, allowed[number] = data[count:], 0
                    await asyncio.sleep(0.01)
                if number in allowed:
                    allowed[number] -= len(data)
                writer.write(data)
                await writer.drain()

    async def relay(reader, writer):
        number = next(numbers)
        their_reader, their_writer = await asyncio.open_connection(*inside)
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer, number))

    async def run():
        listener = await asyncio.start_server(relay, *outside)
        asyncio.get_running_loop().add_reader(support._to_parent.fileno(), obey)
        support.tell()
        await listener.serve_forever()

    asyncio.run(run())
