"""Everything that members say to a server, as seeds."""

from stateless_pg._core.failure import aborted
from stateless_pg._group.protocol.framing import PREAMBLE
from stateless_pg._os import lifetime

from .script import How, Step, say

#: These stand for what only the server can choose. Each has the length of the real thing.
GROUP_ID = "<the latest group's id.>"
PROOF = b"<the proof of the shared token.>"
NONCE = bytes(16)
#: In the first step's `cut`, it gives the server a token.
WITH_TOKEN = 0x80

_CAUSE = aborted(1, "why").to_wire()
_GATHER = "all_gather_obj()"


def hello(who, proof=b""):
    identity = lifetime.identity() if who == 1 else "elsewhere"
    about = {"host": "h", "pid": who, "machine": "m", "process": identity, "keepalive": 30.0}
    return [Step(who, How.RAW, 0, PREAMBLE), say(who, "hello", proof, NONCE, about)]


def _ask(who, *request):
    return [*hello(who), say(who, *request)]


def _group(size):
    return [step for who in range(size) for step in _ask(who, "join", "g", size, who)]


def _both(*message):
    return [say(0, *message), say(1, *message)]


def all_conversations(handed_bytes):
    """Peer 0 makes the calls of `member.py` in the first, and hears something else in each."""
    two, three = _group(2), _group(3)
    greeting, proof = hello(0, PROOF)
    return [
        [
            *two,
            *_both("arrive", "barrier()", False, [], 0),
            *_both("arrive", _GATHER, True, ["c2"], handed_bytes // 2),
            *_both("arrive", "broadcast_obj(src=1)", True, ["c3"], 0),
            *_both("read"),
            *(say(0, "send", 2, 1, ["m0>1#1"], 4096), say(0, "recv", 3, 1, "recv_obj")),
            *(say(1, "send", 2, 0, ["m1>0#1"], 1 << 28), say(1, "room", 4, 0, 4096)),
            *(say(0, "took", 1), say(1, "recv", 3, 0, "recv_obj")),
            *(say(1, "send", 5, 0, ["m1>0#2"], 4096), say(0, "recv_any", 4, 0, "recv_obj")),
            *_both("tidy"),
            *(say(1, "bye", "closed the group"), say(0, "bye", "exited")),
        ],
        [*two, *_both("arrive", _GATHER, True, ["c1"], 1), *_both("arrive", _GATHER, True, [], 0)],
        [*two, say(0, "arrive", "barrier()", False, [], 0), say(0, "expire", 1, 0.5)],
        [*two, say(0, "arrive", "barrier()", False, [], 0), say(1, "arrive", _GATHER, True, [], 0)],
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
            *(say(0, "watch"), say(0, "queue", b"jobs"), say(0, "calls", 5, -1, ["a"], [0, 0])),
            *(say(0, "say", 5, "asking"), say(1, "calls", 5, -1, ["a"], [0])),
            *(say(0, "calls", 5, 2, ["b"], [0]), say(1, "calls", 5, 1, ["c"], [0])),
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
        [greeting._replace(cut=WITH_TOKEN), proof, say(0, "join", "g", 1, None)],
        hello(0, PROOF[::-1]),
    ]
