"""One rank's side of a live group: moving encoded messages, failing, and leaving."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, TypeVar, cast

from stateless_pg._core.call import Call
from stateless_pg._core.deadline import GRACE, SLICE, Deadline
from stateless_pg._core.failure import (
    CLOSED,
    EXITING,
    FORKED,
    Cause,
    Failure,
    abort_reason,
    aborted,
    after_refusals,
    overlapped,
)
from stateless_pg._core.text import describe_exception
from stateless_pg._group.client import board as boards
from stateless_pg._group.client.data import DataLine, Refusal
from stateless_pg._group.client.exiting import WindsUp, leave_as_they_finish
from stateless_pg._group.client.join import Joined
from stateless_pg._group.client.keeper import Keeper
from stateless_pg._group.client.lanes import Job, Lanes, held_up
from stateless_pg._group.client.lifeline import BROKE_THE_PROTOCOL
from stateless_pg._group.client.object_store import ObjectStore
from stateless_pg._group.protocol import auth
from stateless_pg._group.protocol.framing import Buffer
from stateless_pg._group.protocol.messages import (
    ANY,
    CLOSED_IT,
    COLLECTIVE,
    COLLECTIVES,
    DROPPED_IT,
    EXITED,
    IN_GOOD_ORDER,
    MOST_UNREAD_BYTES,
    weight_of,
)
from stateless_pg._os import lifetime
from stateless_pg._os.address import Endpoint
from stateless_pg._os.sockets import Check
from stateless_pg._work import Task

#: Up to this size, word that a value has been read can wait to go with the next call.
_SMALL_BYTES = 1 << 16
#: How often calls on the board look whether the server has anything to say.
_LOOK_SECONDS = 0.002

_log = logging.getLogger("stateless_pg")
_T = TypeVar("_T")
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Member:
    """Its methods raise `Failure`, after breaking the group where the contract says so."""

    def __init__(
        self,
        owner: object,
        joined: Joined,
        token: bytes | None,
        address: str,
        seconds: float,
        after_hosting: Check,
    ) -> None:
        """It leaves when `owner` is collected. If it hosts the server, `after_hosting` follows."""
        self._after_hosting = after_hosting
        membership = joined.membership
        self.rank: int = membership["rank"]
        self.world_size: int = membership["world_size"]
        self.id: str = membership["id"]
        self.label = describe_group(membership["name"], address)
        self.token = token
        self._joined = joined
        line = self.lifeline = joined.lifeline
        line.rank, line.world_size, line.label = self.rank, self.world_size, self.label
        self.told = line.told
        self._keeper = Keeper(joined, token, address, seconds) if line.resume_within else None
        self.data = self._keeper.data if self._keeper else DataLine(joined.data, line)
        key = auth.signing_key(token, self.id)
        self.object_store = ObjectStore(self.data, self.rank, self.world_size, key)
        self.lanes = Lanes(line)
        self._closing = threading.Lock()
        #: How many collectives it has begun, and how many it has refused since the last.
        self.collectives = 0
        self.refused = 0
        self.last_thread = 0
        self._board: boards.Board | None = None
        self._may_have_board = boards.is_allowed()
        self._met_on_board = False
        self._look_at = 0.0
        #: Whether the server must see the next collective, to tell all what they may count on.
        self._has_stored = False
        #: Whether the last collective, if it began a `grow`, found newcomers waiting.
        self.found_newcomers = False
        #: The last collective, if this rank could not decode its result and so may try it again.
        self.unreceived: str | None = None
        #: Holds the id of the thread that is in a public collective. A dict is set in one step.
        self.claim: dict[None, int] = {}
        self._overlap: Cause | None = None
        #: For each rank, at most how much of what was sent to it is unread.
        self._unread: Counter[int] = Counter()
        #: The ranks for which a send is waiting for room.
        self._full: set[int] = set()
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        #: How many deaths its receives from any rank have reported.
        self._deaths_heard = 0
        self._collective_turn = threading.Lock()
        self._turns = {("collective", 0): self._collective_turn}
        # First, as what is tracked is not collected.
        weakref.finalize(owner, self.close, False, DROPPED_IT).atexit = False
        lifetime.track(self, lifetime.MEMBERS)
        if self._keeper:
            self._keeper.start()
        if lifetime.has_left_behind():
            self.close_at_exit()

    @property
    def cause(self) -> Cause | None:
        return self.lifeline.cause

    @property
    def endpoint(self) -> Endpoint:
        """Where it last reached its server."""
        return self._joined.endpoint

    def check(self) -> None:
        if self.lifeline.cause:
            raise Failure(self.lifeline.cause)

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Around the checks of a collective. The next one shows the peers that this was skipped."""
        try:
            yield
        except Exception:
            self.refused += 1
            raise

    def collective(
        self,
        call: str,
        deadline: Deadline,
        messages: Mapping[int, Sequence[Buffer]],
        writers: Sequence[int] = (),
        dst: int = ANY,
        number: int = 0,
        by_server: bool = False,
    ) -> dict[int, Buffer]:
        """Write `messages` by destination, wait for all, and read what `writers` wrote for `dst`.

        `writers` are one rank, or all but perhaps this one. An asynchronous call has been begun
        already, and gives its `number`. A call `by_server` is one that the coordinator must see.
        """
        line, turn, lanes = self.lifeline, self._collective_turn, self.lanes
        if (lanes.queues or lanes.unheard) and not (number or line.cause):
            self.await_earlier(COLLECTIVES, lanes.ahead_of(COLLECTIVES), deadline)
            self.report_to_collective()
        if line.cause or not turn.acquire(False):
            raise self.no_turn()
        try:
            if line.cause:  # the turn's last holder may have failed, and left its answer behind
                raise Failure(line.cause)
            if not number:
                number, call = self.begin_collective(call)
            if number == boards.FIRST_CALL:
                deadline = self._set_up_board(call, deadline)
            received = None
            if board := self._board:
                # Written out, as each further frame would be a tenth of the call.
                if (now := monotonic()) > self._look_at:
                    self._look_at = now + _LOOK_SECONDS
                    if cause := line.poll():
                        raise Failure(cause)
                    if self._keeper and self._met_on_board:  # so all have read the last round
                        self._keeper.forget_collectives()
                payload: Any = None if by_server else b""
                if messages:
                    parts = messages.get(ANY, ())
                    is_whole = len(parts) == 1 and type(parts[0]) is bytes
                    payload = parts[0] if is_whole else boards.payload_of(messages)
                if self._has_stored:
                    payload = None
                # Half, so that all who came in time also reach the server in time.
                patience = (deadline.at - now) / 2
                first, end = (writers[0], writers[-1] + 1) if writers else (0, 0)
                patience = patience if patience < SLICE else SLICE
                received = board.meet(call, payload, patience, first, end)
                if received and dst != ANY:
                    received[first] = boards.share_of(received[first], dst)
            self._met_on_board = received is not None
            if received is None:
                received = self._through_server(call, deadline, messages, writers, dst)
            if self._overlap:
                raise Failure(self._overlap)
            return received
        except BaseException as error:
            board = None  # or the error's traceback would keep its memory
            raise self._break(error) from None
        finally:
            turn.release()

    def _through_server(
        self,
        call: str,
        deadline: Deadline,
        messages: Mapping[int, Sequence[Buffer]],
        writers: Sequence[int],
        dst: int = ANY,
    ) -> dict[int, Buffer]:
        line = self.lifeline
        self._has_stored = False
        number = line.rounds = line.rounds + 1
        record = self._write(number, messages, deadline) if messages else b""
        value = line.meet(call, bool(writers), record, deadline)
        if self._overlap:
            raise Failure(self._overlap)
        if not writers:
            self.found_newcomers = value is True
            return {}
        slot = COLLECTIVES, number, dst
        check = self.store_check(deadline, writing=False)
        if value:
            if type(value) is not bytes:
                raise Failure(line.server_loss(BROKE_THE_PROTOCOL))
            return self.object_store.open(slot, value, writers, self.rank, check)
        received = self.object_store.read(slot, writers, self.rank, check)
        line.send(["read"], urgent=sum(map(len, received.values())) > _SMALL_BYTES)
        return received

    def _set_up_board(self, call: str, deadline: Deadline) -> Deadline:
        """Its rounds go under the caller's `call`, which is what errors and `status` should show.

        Returns the deadline for the call itself, which ranks that came in time must not miss.
        """
        line = self.lifeline
        later, first = deadline.overtime(), line.rounds

        def exchange(
            messages: Mapping[int, Sequence[Buffer]], writers: Sequence[int]
        ) -> dict[int, Buffer]:
            limit = deadline if line.rounds == first else later
            return self._through_server(call, limit, messages, writers)

        place = self.rank, self._joined.membership["local_rank"], self.world_size
        self._board = boards.set_up(*place, self._may_have_board, exchange)
        if self.lifeline.cause:  # it may have been closed meanwhile
            self._board = None
        return deadline if line.rounds == first else later

    def note_stored(self) -> None:
        """It has written to `group.store`. If a restart loses that, the others must find out."""
        self._has_stored = self._keeper is not None

    def begin_collective(self, call: str) -> tuple[int, str]:
        """Its number, and what the ranks compare."""
        self.collectives += 1
        self.last_thread = threading.get_ident()
        if self.refused or self.unreceived:
            call = self._with_refusals(call)
        return self.collectives, call

    def await_earlier(self, lane: int, jobs: list[Job], deadline: Deadline) -> None:
        """Wait for the asynchronous calls ahead of one in `lane`, and fail if a send does."""
        line = self.lifeline
        try:
            for job in jobs:
                while not job.poll(SLICE):
                    self.check()
                    if deadline.passed():
                        self._give_up_on(job, deadline)
                self.check()
                if job.error and job.lane != COLLECTIVES:
                    if lane != COLLECTIVES:
                        job.note_heard()
                    raise job.error_for_later_call(self.rank)
        except BaseException as error:
            if line.cause and isinstance(error, Failure):
                raise Failure(line.cause) from None
            if lane != COLLECTIVES and isinstance(error, Failure):
                raise
            raise self._break(error) from None

    def _give_up_on(self, job: Job, deadline: Deadline) -> None:
        if job.lane == COLLECTIVES:  # the coordinator knows who is missing from that one
            self.lifeline.send(["expire", COLLECTIVE, deadline.seconds])
        if job.lane in self._full:
            raise Failure(held_up(self.rank, job, deadline.seconds))
        if deadline.out_of_grace():
            for earlier in self.lanes.ahead_of(job.lane):
                if earlier.lane in self._full:
                    raise Failure(held_up(self.rank, earlier, deadline.seconds))
            raise Failure(self.lifeline.silence(deadline))

    def report_to_collective(self) -> None:
        """An earlier call's unheard failure fails this one, and so breaks the group."""
        try:
            self.lanes.report(COLLECTIVES)
        except Failure as failure:
            raise self._break(failure) from None

    def no_turn(self) -> Failure:
        if cause := self.lifeline.cause:
            return Failure(cause)
        self._overlap = overlapped(self.rank, "collective calls")
        return Failure(self.lifeline.fail(self._overlap, patience=0))

    def _with_refusals(self, call: str) -> str:
        count = self.refused + (call == self.unreceived)
        self.refused, self.unreceived = 0, None
        return after_refusals(call, count) if count else call

    def _write(
        self, number: int, messages: Mapping[int, Sequence[Buffer]], deadline: Deadline
    ) -> bytes:
        """A small record is not written but returned, to go with the arrival."""
        if ANY in messages and (
            record := self.object_store.small_record((COLLECTIVES, number, ANY), messages[ANY])
        ):
            return record
        slots = {(COLLECTIVES, number, dst): parts for dst, parts in messages.items()}
        self.object_store.write(slots, self.store_check(deadline, writing=True))
        return b""

    def send(self, parts: Sequence[Buffer], dst: int, deadline: Deadline) -> None:
        turn = self._take_turn("send", dst, deadline)
        written = False
        try:
            weight = weight_of(sum(map(len, parts)))
            if self._unread[dst] and self._unread[dst] + weight > MOST_UNREAD_BYTES:
                self._full.add(dst)
                try:
                    self.lifeline.request("room", deadline, dst, weight)
                finally:
                    self._full.discard(dst)
            written = True
            number = self._sent[dst] + 1
            check = self.store_check(deadline, writing=True)
            self.object_store.write({(self.rank, number, dst): parts}, check)
            self._sent[dst] = number
            unread = self.lifeline.request("send", deadline, dst, number, weight)
            self._unread[dst] = unread if type(unread) is int else MOST_UNREAD_BYTES
        except BaseException as error:
            # A departed receiver or a full store harms nobody. Else the message is in doubt.
            kind = error.cause.kind if isinstance(error, Failure) else None
            if kind == "lost" or (kind == "timeout" and not written) or isinstance(error, Refusal):
                raise
            raise self._break(error) from None
        finally:
            turn.release()

    def receive(self, call: str, src: int, deadline: Deadline, use: Callable[[Buffer], _T]) -> _T:
        """`use` of the next message from `src`, which stays the next unless `use` returns."""
        turn = self._take_turn("receive", src, deadline)
        try:
            try:
                self.lifeline.request("recv", deadline, src, call)
            except BaseException as error:
                raise self._not_received(error) from None
            return self._take(src, deadline, use)
        finally:
            turn.release()

    def receive_any(self, call: str, deadline: Deadline, use: Callable[[int, Buffer], _T]) -> _T:
        """The same for the oldest message from any rank. `use` is given its source too."""
        own_turn = self._take_turn("receive", ANY, deadline)
        try:
            while True:
                src, taken = self._oldest(call, deadline)
                # A thread that receives from `src` by name may take this one, and wait for more.
                turn = self._turns.setdefault(("receive", src), threading.Lock())
                if turn.acquire(timeout=SLICE):
                    try:
                        if self._received[src] == taken:
                            return self._take(src, deadline, functools.partial(use, src))
                    finally:
                        turn.release()
                if deadline.passed():
                    raise self._behind("receive", deadline)
        finally:
            own_turn.release()

    def _oldest(self, call: str, deadline: Deadline) -> tuple[int, int]:
        """The source of the oldest waiting message, and how many it sent before that one."""
        try:
            match self.lifeline.request("recv_any", deadline, self._deaths_heard, call):
                case [int(src), int(taken)] if (
                    0 <= src < self.world_size and taken <= self._received[src]
                ):
                    return src, taken
        except BaseException as error:
            self._deaths_heard += isinstance(error, Failure) and error.cause.kind == "lost"
            raise self._not_received(error) from None
        raise self._break(Failure(self.lifeline.server_loss(BROKE_THE_PROTOCOL)))

    def _take(self, src: int, deadline: Deadline, use: Callable[[Buffer], _T]) -> _T:
        try:
            slot = src, self._received[src] + 1, self.rank
            check = self.store_check(deadline, writing=False)
            message = self.object_store.read(slot, [src], None, check)[src]
        except BaseException as error:
            raise self._not_received(error) from None
        result = use(message)
        try:
            self._received[src] += 1
            self.lifeline.send(["took", src, self._received[src]])
        except BaseException as error:
            raise self._break(error) from None
        return result

    def _not_received(self, error: BaseException) -> BaseException:
        kind = error.cause.kind if isinstance(error, Failure) else None
        harmless = kind in ("lost", "timeout") or isinstance(error, MemoryError)
        return error if harmless else self._break(error)

    def abort(self, reason: str) -> None:
        if not self.lifeline.cause:
            self.lifeline.fail(aborted(self.rank, reason), patience=0)
        self.told.note()

    def close(self, block: bool = True, how: str = CLOSED_IT, cause: Cause = CLOSED) -> None:
        if self._closing.acquire(False):
            lifetime.finish_closing(lambda block: self._leave(block, how, cause), block)

    def close_at_exit(self) -> None:
        reason = abort_reason(sys.exc_info()[1] or getattr(sys, "last_value", None))
        if not reason and not lifetime.has_left_behind() and self.wind_up():
            leave_as_they_finish(each for each in lifetime.tracked() if isinstance(each, Member))
        self.close(how=f"exited with {reason}" if reason else EXITED, cause=EXITING)

    def wind_up(self) -> list[Task]:
        tasks: list[Task] = [job for job in self.lanes.pending() if job.is_wanted()]
        for dependent in list(self.lifeline.dependents):
            if isinstance(dependent, WindsUp):
                tasks += dependent.wind_up()
        return tasks

    def disown(self) -> None:
        self.lifeline.cause = self.lifeline.lost = FORKED
        self._closing.acquire(False)
        self.lanes.unheard = {}

    def _leave(self, block: bool, how: str, cause: Cause) -> None:
        try:
            # Both come before the cause is set, as their pending calls still need the group.
            if block and how in IN_GOOD_ORDER:
                self.lanes.drain()
            for dependent in list(self.lifeline.dependents):
                dependent.close(cause, block)
        finally:
            hosting = block and self.rank in self.lifeline.hosts
            broken, self.lifeline.cause = self.lifeline.cause, cause
            self._board = None
            lifetime.forget(self)
            if self._keeper:
                self._keeper.leave(cause, how, block, bool(broken))
            else:
                self.data.close()
                self.lifeline.close(cause, how, patience=GRACE if hosting else 0)
        if block:
            self.lanes.join()
        if how in (DROPPED_IT, EXITED) and (error := self.lanes.last_report()):
            _log.warning("nobody waited for a call on %s: %s", self.label, error)
        if hosting:
            self._after_hosting()

    def _take_turn(self, kind: str, rank: int, deadline: Deadline) -> threading.Lock:
        if cause := self.lifeline.cause:
            raise Failure(cause)
        turn = self._turns.get((kind, rank)) or self._turns.setdefault(
            (kind, rank), threading.Lock()
        )
        while not (turn.acquire(False) or turn.acquire(timeout=min(SLICE, deadline.remaining()))):
            if deadline.passed():
                raise self._behind(kind, deadline)
        if self.lifeline.cause:
            turn.release()
            self.check()
        return turn

    def _behind(self, kind: str, deadline: Deadline) -> Failure:
        text = f"timed out after {deadline.seconds:g} s behind another thread's {kind}"
        return Failure(Cause("timeout", text, (self.rank,)))

    def _break(self, error: BaseException) -> BaseException:
        if isinstance(error, Failure):
            # Whatever the coordinator could say, it has had its time to say.
            return Failure(self.lifeline.fail(error.cause, patience=0))
        self.abort(describe_exception(error))
        return error

    def store_check(self, deadline: Deadline, writing: bool) -> Check:
        def check() -> None:
            # A read goes on in a broken group: its call may have returned on other ranks.
            cause = self.lifeline.poll()
            if cause and (writing or self.lifeline.lost):
                raise Failure(cause)
            if deadline.out_of_grace():
                raise Failure(self.lifeline.silence(deadline))

        return check


def describe_group(name: str, address: str) -> str:
    return f'group "{name}" ({address})' if name else f"group {address}"


def collective(method: _Method) -> _Method:
    """Marks a group's collective. If it raises before it has begun, the next one says so.

    Two threads must not be in it at once, even while one is still encoding.
    """

    @functools.wraps(method)
    def counted(self: Any, *arguments: Any, **options: Any) -> Any:
        member: Member = self._member
        begun, own = member.collectives, threading.get_ident()
        try:
            if member.claim.setdefault(None, own) != own:
                with Call(method.__name__, member.label, member):
                    raise member.no_turn()
            return method(self, *arguments, **options)
        except Exception:
            member.refused += member.collectives == begun
            raise
        finally:
            if member.claim.get(None) == own:
                member.claim.clear()

    return cast(_Method, counted)


def members_with_token(tokens: Collection[bytes]) -> list[Member]:
    """This process's places in the groups that have one of `tokens`, and so in their parts too."""
    return [m for m in lifetime.tracked() if isinstance(m, Member) and m.token in tokens]
