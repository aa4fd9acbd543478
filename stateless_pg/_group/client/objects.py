"""A member's objects: encoding them, decoding a collective's, and making calls asynchronous."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stateless_pg import _codec as codec
from stateless_pg._core.call import Call
from stateless_pg._core.deadline import Deadline
from stateless_pg._group.client.inbox import Inbox, Receive
from stateless_pg._group.client.lanes import Job
from stateless_pg._group.client.member import Member
from stateless_pg._group.protocol.messages import ANY, COLLECTIVES
from stateless_pg._store.client import Buffer
from stateless_pg._work import Work

#: Decoding messages in one pass pays from about this many.
_FEWEST_TOGETHER = 7
_DECODED_TOGETHER_BYTES = 1 << 20

#: Makes a collective's result from the messages that it read, by writer.
Result = Callable[[dict[int, Buffer]], Any]


class Objects:
    """Given an `owner`, a call returns a `Work`, and keeps that group open until it has ended."""

    def __init__(self, member: Member, allow_pickle: bool) -> None:
        self._member, self._allow_pickle = member, allow_pickle
        # Not a method, as the inbox would then hold this in a cycle.
        self._decode: Callable[[Buffer], Any] = lambda raw: codec.decode(
            raw, allow_pickle=allow_pickle
        )
        self._inbox = Inbox(member, self._decode)

    def encode(self, obj: Any) -> Sequence[Buffer]:
        return codec.encode(obj, allow_pickle=self._allow_pickle)

    def decode_one(self, received: dict[int, Buffer]) -> Any:
        return self._decode(received.popitem()[1])

    def decode_all(self, own: Any, received: dict[int, Buffer]) -> list[Any]:
        """In rank order, with `own` in this rank's place."""
        if len(received) == 1:
            objects = [self._decode(received.popitem()[1])]
        elif (
            len(received) >= _FEWEST_TOGETHER
            and sum(map(len, received.values())) <= _DECODED_TOGETHER_BYTES
        ):
            messages = list(map(received.__getitem__, sorted(received)))
            objects = codec.decode_all(messages, self._allow_pickle)
        else:  # each message is freed as soon as it has been decoded
            objects = [self._decode(received.pop(rank)) for rank in sorted(received)]
        objects.insert(self._member.rank, own)
        return objects

    def collective(
        self,
        call: str,
        deadline: Deadline,
        owner: object,
        result: Result,
        messages: Mapping[int, Sequence[Buffer]],
        writers: Sequence[int] = (),
        dst: int = ANY,
    ) -> Any:
        """The arguments from `messages` on are those of `Member.collective`."""
        member = self._member
        if owner is not None:
            copies = {name: _snapshot(parts) for name, parts in messages.items()}
            rest = copies, writers, dst
            return self._start_collective(call, deadline.seconds, owner, result, rest)
        received = member.collective(call, deadline, messages, writers, dst)
        try:
            return result(received)
        except Exception:
            member.unreceived = call
            raise

    def send(self, call: str, deadline: Deadline, owner: object, obj: Any, dst: int) -> Work | None:
        member, lanes = self._member, self._member.lanes
        if owner is None:
            if lanes.queues or lanes.unheard:
                member.await_earlier(dst, lanes.ahead_of(dst), deadline)
                lanes.report(dst)
            member.send(self.encode(obj), dst, deadline)
            return None
        parts, seconds = _snapshot(self.encode(obj)), deadline.seconds
        frame = Call(call, member.label)
        job = Job(frame, member, owner, dst, lambda: member.send(parts, dst, Deadline(seconds)))
        lanes.submit(job)
        return Work(job)

    def receive(
        self, call: str, deadline: Deadline, owner: object, src: int, use: Callable[[Any], Any]
    ) -> Any:
        """`use` of the next object from `src`, or from `ANY`, the oldest with its source."""
        member, decode = self._member, self._decode
        if member.lanes.unheard:
            member.lanes.report(None)
        if owner is not None or self._inbox.is_in_use():
            receive = Receive(self._inbox, call, src, deadline, use)
            work = Work(receive)
            self._inbox.submit(receive, owner)
            return work.wait() if owner is None else work
        if src == ANY:
            return member.receive_any(call, deadline, lambda rank, raw: (rank, decode(raw)))
        return member.receive(call, src, deadline, lambda raw: use(decode(raw)))

    def _start_collective(
        self, call: str, seconds: float, owner: object, result: Result, rest: tuple[Any, ...]
    ) -> Work:
        member = self._member
        member.check()
        sends = [job for job in member.lanes.ahead_of(COLLECTIVES) if job.lane != COLLECTIVES]
        member.report_to_collective()
        number, compared = member.begin_collective(call)

        def action() -> Any:
            deadline = Deadline(seconds)
            member.await_earlier(COLLECTIVES, sends, deadline)
            messages, writers, dst = rest
            received = member.collective(compared, deadline, messages, writers, dst, number)
            try:
                return result(received)
            except Exception:
                # Only a call that is made once this is known can be a second try.
                on_heard.append(lambda: setattr(member, "unreceived", call))
                raise

        job = Job(Call(call, member.label), member, owner, COLLECTIVES, action)
        on_heard = job.on_heard
        member.lanes.submit(job)
        return Work(job)


def _snapshot(parts: Sequence[Buffer]) -> list[Buffer]:
    """Large parts are views of the object, which the caller is free to change after the call."""
    return [part if type(memoryview(part).obj) is bytes else bytes(part) for part in parts]
