"""What a round does, drawn from its seed: the groups, their scripts and the faults.

The seed fixes the plan but not the scheduler, so a race may take many runs of one seed to recur.
"""

import random
from typing import NamedTuple

#: The standalone server's number among the processes.
SERVER = -1
#: A timeout that the round may run into, and one that it must not.
SHORT, LONG = 3.0, 15.0
#: The standalone server's `resume_within`, in the rounds in which it has one.
WITHIN = 2.0
#: The server is killed, or told to end, and another takes its place in time.
RESTARTS = ("kill+start", "term+start")

OBJECT_COLLECTIVES = (
    *("barrier", "broadcast_obj", "all_gather_obj", "gather_obj", "scatter_obj"),
    *("objects_refused_by_all", "overlapped_objects", "send_and_overlap", "grow_by_nobody"),
)
#: Each takes what the step before it sent.
RECEIVES = ("recv_obj", "recv_any")
TENSOR_COLLECTIVES = (
    *("all_reduce", "broadcast", "all_gather", "reduce_scatter", "reduce"),
    *("all_to_all", "gather", "scatter", "tensors_refused_by_all", "push"),
    *("tensor_barrier", "all_to_all_single", "overlapped_tensors", "sharded_push"),
)
TRANSFERS = ("ring", "crossing")
#: These make several asynchronous calls, each with a timeout of its own, in place of one.
_OVERLAPPING = {
    "overlapped_objects": "all_gather_obj",
    "send_and_overlap": "send_obj",
    "stream_objects": "barrier",
    "overlapped_tensors": "all_reduce",
    "crossing": "ring",
}
#: Only a collective tells a receiver from any rank that one sender has left in order.
_MESSAGES = (
    ("send_obj", "recv_obj"),
    ("send_obj", "recv_any", "barrier"),
    ("send_and_overlap", "recv_obj"),
    ("stream_objects",),
    ("store_write", "barrier", "store_read"),
    ("store_relay",),
)
#: Each takes up what was left by the last of these steps before it.
LOOKS_BACK = dict.fromkeys(RECEIVES, ("send_obj", "send_and_overlap"))
LOOKS_BACK["store_read"] = ("store_write",)
OPENERS = ("join", "subgroup", "split", "shrink", "grow", "communicator")

#: A pause is over long before any timeout, a stall outlasts one, and a freeze is for good.
_RANK_FAULTS = {
    "kill": 7,
    "interrupt": 4,
    "abort": 3,
    "exit": 4,
    "pause": 2,
    "stall": 2,
    "freeze": 2,
}
_SERVER_FAULTS = {"kill": 3, "exit": 2, "pause": 1, "stall": 1, "freeze": 1}


class Op(NamedTuple):
    """One step of a script. An opener's steps act on what it made, up to the matching `close`."""

    name: str
    #: A backend, or for `subgroup` and `split`, each process's colour and key. For a call that
    #: moves data, the processes that make it with `async_op=True`. For `grow`, its count.
    detail: object = None


class Group(NamedTuple):
    #: The process of each rank.
    members: tuple[int, ...]
    #: The process that the server is in.
    server: int
    script: tuple[Op, ...]
    #: What the survivors do after an error.
    recovery: tuple[Op, ...]
    #: The processes that its one `grow` is to admit. They are in no other group.
    newcomers: tuple[int, ...] = ()

    @property
    def processes(self):
        return self.members + self.newcomers

    @property
    def grows_at(self):
        return [op.name for op in self.script + self.recovery].index("grow")


class Fault(NamedTuple):
    kind: str
    victim: int
    #: It strikes `delay` seconds after process `cue` reaches `step` of `group`, or else recovers.
    cue: int
    group: int
    step: int
    delay: float
    #: For a pause, a stall or a restart.
    seconds: float = 0.0


class Plan(NamedTuple):
    seed: int
    groups: tuple[Group, ...]
    #: For each process, the group that its main thread runs. The others get a thread each.
    mains: dict[int, int]
    faults: tuple[Fault, ...]
    resume_within: float = 0.0

    def faults_on(self, number):
        """Those that may make a call of this group fail."""
        group = self.groups[number]
        return [
            fault
            for fault in self.faults
            if fault.victim in (*group.processes, group.server)
            and fault.kind not in ("pause", *RESTARTS)
            and (fault.kind not in ("abort", "interrupt") or fault.group == number)
        ]

    def timeout(self, number, call):
        kinds = {fault.kind for fault in self.faults_on(number)}
        may_lack_one = kinds and call in ("join", "grow", "enlist")
        return SHORT if kinds & {"stall", "freeze"} or may_lack_one else LONG

    def __str__(self):
        lines = [f"main threads: {self.mains}, resume within {self.resume_within:g} s"]
        lines += map(str, self.faults)
        for number, group in enumerate(self.groups):
            steps = enumerate(group.script + group.recovery)
            lines.append(f"group {number}: processes {group.members}, server in {group.server}")
            lines[-1] += f", newcomers {group.newcomers}" * bool(group.newcomers)
            lines.append("  " + " ".join(f"{i}:{op.name}{op.detail or ''}" for i, op in steps))
        return "\n".join(lines)


#: Shared memory, Gloo, and the two together over pretended hosts.
_BACKENDS = ("shm", "shm", "gloo", "gloo", "mixed", "mixed, 0 alone", "mixed, dealt")


def draw(seed):
    rng = random.Random(seed)
    processes = range(rng.choice((3, 3, 4, 4, 5)))
    groups = [_group(rng, processes) for _ in range(rng.choice((2, 2, 3)))]
    restarts = rng.choices((0, 1, 2, 3), (8, 6, 4, 2))[0]
    if restarts:
        groups[0] = groups[0]._replace(server=SERVER)
    if rng.random() < 0.7:
        groups[0] = _growing(rng, groups[0], len(processes))
    everyone = sorted({p for group in groups for p in group.processes})
    seats = {p: [n for n, group in enumerate(groups) if p in group.processes] for p in everyone}
    mains = {p: rng.choice(numbers) for p, numbers in seats.items()}
    faults = {}
    for _ in range(rng.choices((0, 1, 2), (6 if restarts else 1, 13, 6))[0]):
        fault = _fault(rng, groups, mains, spares_server=restarts)
        faults[fault.victim] = fault
    faults = list(faults.values())
    faults += [_restart(rng, groups, faults) for _ in range(restarts)]
    within = WITHIN if restarts or rng.random() < 0.3 else 0.0
    plan = Plan(seed, tuple(groups), mains, tuple(faults), within)
    return plan._replace(groups=tuple(_fitted(plan, number) for number in range(len(groups))))


def _fitted(plan, number):
    """Without the steps that these faults could rightly make outlast a timeout, or run into one."""
    group, faults, instead = plan.groups[number], plan.faults_on(number), {}
    stops = sum(fault.kind in ("stall", "freeze") for fault in faults)
    if stops:  # a receiver of weights has no timeout
        instead["push"] = instead["sharded_push"] = "broadcast"
    if stops > 1:
        instead |= _OVERLAPPING
    if len(faults) > 1:  # two receivers whose senders both leave in order wait for each other
        instead["recv_any"] = "recv_obj"
    if faults:  # a wait for a key does not end when the rank that was to set it leaves in order
        instead["store_relay"] = "store_write"
    if group.newcomers:
        instead["grow_by_nobody"] = "barrier"
    script, recovery = (
        tuple(Op(instead[op.name]) if op.name in instead else op for op in steps)
        for steps in (group.script, group.recovery)
    )
    return group._replace(script=script, recovery=recovery)


def _group(rng, processes):
    members = tuple(rng.sample(processes, rng.randint(2, min(4, len(processes)))))
    recovery = [Op("shrink"), Op("all_gather_obj")]
    recovery += _communicator(rng, members) if rng.random() < 0.3 else []
    return Group(
        members,
        rng.choice((SERVER, members[0])),
        (Op("join"), *_steps(rng, members, rng.randint(3, 6), nested=False), Op("close")),
        (*recovery, Op("close")),
    )


def _growing(rng, group, first):
    """It grows near the start or the end of its script, or else once it has been shrunk."""
    newcomers = tuple(range(first, first + rng.choice((1, 1, 2, 2, 3))))
    count = rng.choice((None, 1)) if len(newcomers) == 1 else len(newcomers)
    inner = _steps(rng, group.members + newcomers, rng.randint(1, 3), nested=True)
    block = Op("grow", count), *inner, Op("close"), Op("all_gather_obj")
    part, at = rng.choice((("script", 1), ("script", -1), ("recovery", 2)))
    steps = getattr(group, part)
    return group._replace(newcomers=newcomers, **{part: steps[:at] + block + steps[at:]})


def _steps(rng, members, count, nested):
    """They end with a collective: once a host has left, its members cannot message each other."""
    steps = []
    for left in reversed(range(count)):
        kinds = {"collective": 5, "communicator": 2, "messages": 3 * bool(left)}
        kinds["derive"] = 2 * bool(left and not nested)
        match rng.choices(list(kinds), list(kinds.values()))[0]:
            case "collective":
                names = [name for name in OBJECT_COLLECTIVES if name != "send_and_overlap"]
                steps.append(_call(rng, members, rng.choice(names)))
            case "communicator":
                steps += _communicator(rng, members)
            case "messages":
                steps += [_call(rng, members, name) for name in rng.choice(_MESSAGES)]
            case "derive":
                name = rng.choice(("subgroup", "split"))
                colors = (0, 0, None) if name == "subgroup" else (0, 0, 1, 1, None)
                places = {p: (rng.choice(colors), rng.randrange(3)) for p in members}
                inner = _steps(rng, members, rng.randint(1, 3), nested=True)
                inner += _refusal_by_one(rng) if rng.random() < 0.5 else []
                steps += [Op(name, places), *inner, Op("close")]
    return steps


def _refusal_by_one(rng):
    """It breaks its group, so it comes last, and behind a call that all have then finished."""
    if rng.random() < 0.5:
        return [Op("barrier"), Op("objects_refused_by_one")]
    opener = Op("communicator", rng.choice(_BACKENDS))
    return [opener, Op("all_reduce"), Op("tensors_refused_by_one"), Op("close")]


def _call(rng, members, name):
    plain = *_OVERLAPPING, "push", "sharded_push", "grow_by_nobody"
    if name in plain or name.startswith("store_") or rng.random() < 0.5:
        return Op(name)
    return Op(name, tuple(rng.sample(members, rng.randint(1, len(members)))))


def _communicator(rng, members):
    likelier = (*TRANSFERS, "crossing", "overlapped_tensors", "push") * 2
    names = rng.choices((*TENSOR_COLLECTIVES, *likelier), k=rng.randint(0, 3))
    calls = [_call(rng, members, name) for name in (*names, rng.choice(TENSOR_COLLECTIVES))]
    return [Op("communicator", rng.choice(_BACKENDS)), *calls, Op("close")]


def _fault(rng, groups, mains, spares_server):
    victim = cue = rng.choice(list(mains))
    number = rng.choice([n for n, group in enumerate(groups) if cue in group.processes])
    kinds = _RANK_FAULTS
    if groups[number].server == SERVER and rng.random() < 0.3 and not spares_server:
        victim, kinds = SERVER, _SERVER_FAULTS
    kind = rng.choices(list(kinds), list(kinds.values()))[0]
    if victim != SERVER and kind in ("interrupt", "exit"):
        number = mains[victim]
    step, delay = _moment(rng, groups[number], cue)
    seconds = {"pause": rng.uniform(0.01, 0.5), "stall": SHORT + rng.uniform(-0.2, 1.5)}
    return Fault(kind, victim, cue, number, step, delay, round(seconds.get(kind, 0), 2))


def _restart(rng, groups, faults):
    """Often beside another fault, so that the two fall together."""
    number = rng.choice([n for n, group in enumerate(groups) if group.server == SERVER])
    cue = rng.choice(groups[number].processes)
    step, delay = _moment(rng, groups[number], cue)
    if faults and rng.random() < 0.4:
        _, _, cue, number, step, _, _ = rng.choice(faults)
    outage = round(rng.choice((0.001, rng.uniform(0.01, 0.4))), 3)
    return Fault(rng.choice(RESTARTS), SERVER, cue, number, step, delay, outage)


def _moment(rng, group, cue):
    script = group.script
    weights = [2 if op.name in (*OPENERS, *_OVERLAPPING, "recv_any") else 1 for op in script]
    step = rng.choices(range(len(script)), weights)[0]
    if cue in group.newcomers:
        step = group.grows_at + rng.choice((0, 0, 1, 2))
    return step, round(rng.choice((0, rng.uniform(0, 0.002), rng.uniform(0, 0.02))), 4)
