"""Everything that members say to a server, as seeds."""

from stateless_pg._core.failure import aborted
from stateless_pg._group.protocol.framing import PREAMBLE
from stateless_pg._group.protocol.messages import ANY, COLLECTIVES, RECORD
from stateless_pg._os import lifetime

from .mutator import pack
from .object_store import record_of
from .script import How, Step, say, transfer

#: These stand for what only the server can choose. Each has the length of the real thing.
GROUP_ID = "<the latest group's id.>"
PROOF = b"<the proof of the shared token.>"
CHALLENGE = b"<its lifeline's>"
NONCE = bytes(16)
#: In the first step's `cut`, they give the server a token, and let its groups resume.
WITH_TOKEN, RESUMABLE = 0x80, 0x40
#: Added to a lifeline's number, it gives that of its data connection.
DATA = 6

_CAUSE = aborted(1, "why").to_wire()
_GATHER = "all_gather_obj()"


def hello(who, proof=b"", repeating=False):
    identity = lifetime.identity() if who == 1 else "elsewhere"
    about = {"host": "h", "pid": who, "machine": "m", "process": identity, "keepalive": 30.0}
    return _greet(who, proof, about | {"ticket": bytes([who] * 8), "repeating": repeating})


def _greet(who, proof, about):
    return [Step(who, How.RAW, 0, PREAMBLE), say(who, "hello", proof, NONCE, about)]


def _data(*lifelines, proof=b""):
    return [step for who in lifelines for step in _greet(DATA + who, proof, {"data_of": CHALLENGE})]


def _with(options, steps):
    return [steps[0]._replace(cut=options), *steps[1:]]


def _put(who, *slot, stray=False):
    """A `stray` chunk keeps a collective's record from going with the answer."""
    record = record_of(who)
    pieces = [[*slot, who, RECORD, len(record)]] + [[*slot, who, 0, 0]] * stray
    return transfer(DATA + who, ["put", pieces], record)


def _get(who, *slot):
    return transfer(DATA + who, ["get", *slot, ANY, RECORD])


def _store(who, *requests):
    return [transfer(DATA + who, ["store", n, 0], list(each)) for n, each in enumerate(requests)]


def _ask(who, *request):
    return [*hello(who), say(who, *request)]


def _group(size):
    return [step for who in range(size) for step in _ask(who, "join", "g", size, who)]


def _both(*message):
    return [say(0, *message), say(1, *message)]


def _members_calls():
    """Peer 0 makes the calls of `member.py`."""
    return [
        *_group(2),
        *_data(0, 1),
        *(say(0, "arrive", "barrier()", False, b""), say(0, "stuck")),
        say(1, "arrive", "barrier()", False, b""),
        *(say(who, "arrive", _GATHER, True, record_of(who)) for who in (0, 1)),
        _put(1, COLLECTIVES, 3, ANY, stray=True),
        *(say(who, "arrive", "broadcast_obj(src=1)", not who, b"") for who in (0, 1)),
        *(_get(0, COLLECTIVES, 3, ANY), say(0, "read")),
        *(_put(0, 0, 1, 1), say(0, "send", 2, 1, 1, 4096), say(0, "recv", 3, 1, "recv_obj")),
        *(_put(1, 1, 1, 0), say(1, "send", 2, 0, 1, 1 << 28), say(1, "room", 4, 0, 4096)),
        *(_get(0, 1, 1, 0), say(0, "took", 1, 1), say(1, "recv", 3, 0, "recv_obj")),
        *(_put(1, 1, 2, 0), say(1, "send", 5, 0, 2, 4096), say(0, "recv_any", 4, 0, "recv_obj")),
        *(_get(0, 1, 2, 0), say(0, "took", 1, 2)),
        *_store(0, ("get", [b"a"]), ("missing", [b"a"])),
        say(0, "await", 5, b"k", b"a", "store.get('a')"),
        *_store(1, ("set", [b"a"], [b"1"]), ("push", b"jobs", b"x")),
        *_store(0, ("get", [b"a"]), ("add", b"a", 2), ("compare_set", b"a", b"3", b"4")),
        *_store(0, ("list",), ("pop", b"jobs"), ("count",)),
    ]


def _store_calls():
    requests = [
        *(("set", [b"a", b"b"], [b"1", b""]), ("append", b"a", b"0"), ("add", b"a", -1)),
        *(("push", b"a", b"x"), ("push", b"a", b"y"), ("length", b"a"), ("pop", b"a")),
        *(("get", [b"b", b"a"]), ("delete", b"b"), ("nothing",), ("append", b"c", bytes(8192))),
    ]
    waits = [say(1, "await", n, b"kq", key, "store.wait") for n, key in enumerate([b"a", b"z"], 2)]
    return [*_group(2), *_data(0), *waits, *_store(0, *requests), say(1, "expire", 3, 0.5)]


def _restarts():
    def resume(who, size, **more):
        terms = {"id": "old", "name": "g", "lineage": "g", "seconds": 9.0, "replaces": ["older"]}
        request = say(who, "resume", terms | {"world_size": size} | more, who, 0.5)
        return [*hello(who), *_data(who), request]

    ends, tickets = bytes(15) + b"\1", bytes(8) + bytes([1] * 8)
    copy = {b"ka": b"1", b"qjobs": ends, b"i0/jobs": b"x", b"r0": pack([0, 1])}
    ready = "ready", 0, False, 0, [], [], 0
    return [
        [
            *(*resume(0, 3), _put(0, 0, 1, 1), _put(0, COLLECTIVES, 2, ANY)),
            *(say(0, "kept", 0, 1, 1, 4096, 1), say(0, "departed", [[2, "exited", 2, 2]])),
            *(say(0, "ready", 2, False, 0, [1], [3], 7), *resume(1, 3)),
            *(say(1, "ready", 1, True, 2, [], [], 0), transfer(DATA, ["load"], [7, copy])),
            *_store(0, ("add", b"a", 1), ("push", b"jobs", b"y"), ("pop", b"jobs")),
            *(say(1, "recv", 2, 0, "recv_obj"), say(1, "took", 0, 1), say(1, "read")),
        ],
        [*resume(0, 2), say(0, "broken", _CAUSE), say(0, "stored", 0), say(0, *ready)],
        [
            *resume(0, 2, tickets=tickets, parent_ranks=[0, None]),
            *(*hello(1, repeating=True), say(1, "enlist", "g"), say(0, *ready)),
        ],
        [
            *(*_group(2), *_data(0, 1), _put(1, 1, 1, 0), say(1, "send", 2, 0, 1, 4096)),
            *(say(1, "retire", 0, 3, [1, 0], [2, 0]), say(1, "leaving", "exited")),
            *(
                transfer(DATA, ["bequest", 1]),
                say(0, "inherited", 1),
                *_ask(2, "shrink", GROUP_ID, 0),
            ),
        ],
        _members_calls(),
        _store_calls(),
    ]


def all_conversations():
    """Peer 0 hears something else in each."""
    two, three = _group(2), _group(3)
    growing = [*two, *_ask(2, "enlist", "g"), *_both("arrive", "grow()", False, b"")]
    return [
        [*_members_calls(), say(1, "bye", "closed the group"), say(0, "bye", "exited")],
        _store_calls(),
        *(_with(RESUMABLE, steps) for steps in _restarts()),
        [*growing, *_ask(3, "grow", GROUP_ID, 0, 1, None), *_ask(4, "grow", GROUP_ID, 1, 1, None)],
        [
            *(*growing, *_ask(3, "grow", GROUP_ID, 0, 1, 2), *_ask(4, "grow", GROUP_ID, 1, 1, 2)),
            *(say(3, "expire", 0, 0.5), say(2, "expire", 0, 0.5)),
        ],
        [*two, say(0, "arrive", "barrier()", False, b""), say(0, "expire", 1, 0.5)],
        [*two, say(0, "arrive", "barrier()", False, b""), say(1, "arrive", _GATHER, True, b"")],
        [*two, say(0, "recv", 2, 1, "recv_obj"), say(0, "expire", 2, 0.5), say(1, "fail", _CAUSE)],
        [
            *three,
            *(say(0, "recv_any", 2, 0, "recv_obj"), say(0, "expire", 2, 0.5)),
            *(say(0, "recv_any", 3, 0, "recv_obj"), Step(2, How.HANG_UP, 0, b"")),
            *(say(0, "recv_any", 4, 1, "recv_obj"), say(1, "bye", "exited")),
        ],
        [*two, say(0, "watch"), say(1, "retire", 0, 3, [1, 0], [2, 0]), say(1, "bye", "exited")],
        [
            *two,
            *(say(0, "watch"), say(0, "calls", 5, -1, 0, ["a"], [0, 0])),
            *(say(0, "say", 5, "asking"), say(1, "calls", 5, -1, 0, ["a"], [0])),
            *(say(0, "calls", 5, 2, 0, ["b"], [0]), say(1, "calls", 5, 1, 0, ["c"], [0])),
            *(say(0, "say", 5, "leaving"), say(1, "say", 5, "hurry"), say(1, "say", 5, [0])),
            *(say(1, "say", 5, "holding"), say(0, "say", 5, "impatient")),
            *(*_both("say", 5, "safe"), say(0, "unwatch")),
        ],
        [*_ask(0, "join", "", 2, 1, 9.0, {"job": "a"}), *_ask(1, "rival", "", 9.0)],
        [*three, say(0, "mark", 0, 4), say(0, "stalled", 0, 4, "all_reduce", 0.5)],
        [*three, say(1, "waiting", "send", 2.0, [2]), *_ask(3, "status"), say(1, "waited")],
        [
            *two,
            *_ask(2, "subgroup", GROUP_ID, 0, [1, 0]),
            *_ask(3, "subgroup", GROUP_ID, 1, [1, 0]),
        ],
        [
            *three,
            Step(2, How.HANG_UP, 0, b""),
            *_ask(3, "shrink", GROUP_ID, 0),
            *_ask(4, "shrink", GROUP_ID, 1),
        ],
        [*three, *_ask(3, "shrink", GROUP_ID, 0), say(3, "expire", 0, 0.5)],
        [*_ask(0, "join", "", 3, None), *_ask(1, "join", "", 3, 0), say(1, "fail", _CAUSE)],
        [*_ask(0, "join", "g", 3, 1), *_ask(2, "status"), say(0, "expire", 0, 0.5)],
        _with(WITH_TOKEN, [*hello(0, PROOF), *_data(0, proof=PROOF), say(0, "join", "g", 1, None)]),
        hello(0, PROOF[::-1]),
    ]
