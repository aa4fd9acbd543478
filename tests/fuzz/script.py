"""An input as a conversation: who sends what, and where the network cuts it."""

import enum
import struct
from typing import NamedTuple

from .mutator import pack, unpack

_HEAD = struct.Struct("<BBBH")
_MOST_STEPS = 64


class How(enum.IntEnum):
    FRAME = 0  # the bytes get their length in front
    RAW = 1
    HELD = 2  # a frame that goes in one piece with its sender's next
    HANG_UP = 3
    DATA = 4  # a message and its payload, framed for a data connection


class Step(NamedTuple):
    who: int
    how: int
    cut: int
    data: bytes


def say(who, *message):
    return Step(who, How.FRAME, 0, pack(message))


def transfer(who, message, payload=b""):
    """A payload that is not bytes gets packed, and until then can be damaged field by field."""
    return Step(who, How.DATA, 0, pack([message, payload]))


def write(steps):
    return b"".join(_HEAD.pack(*step[:3], len(step.data)) + step.data for step in steps)


def read(data):
    """Any bytes are a script."""
    steps, at = [], 0
    while at + _HEAD.size <= len(data) and len(steps) < _MOST_STEPS:
        who, how, cut, size = _HEAD.unpack_from(data, at)
        at += _HEAD.size + size
        steps.append(Step(who, how % len(How), cut, data[at - size : at]))
    return steps


def pieces(steps):
    """Each sender's bytes as they arrive, with b"" where it hangs up."""
    held = {}
    for who, how, cut, data in steps:
        if how == How.HANG_UP:
            yield who, b""
            continue
        data = held.pop(who, b"") + _framed(how, data)
        if how == How.HELD:
            held[who] = data
        else:
            yield from ((who, piece) for piece in (data[:cut], data[cut:]) if piece)


def _framed(how, data):
    if how != How.DATA:
        return data if how == How.RAW else struct.pack("!I", len(data)) + data
    match unpack(data):
        case [[message, payload]]:
            data, payload = pack(message), payload if type(payload) is bytes else pack(payload)
        case _:
            payload = b""
    return struct.pack("!II", len(data), len(payload)) + data + payload


def mutate(data, mutator):
    rng, steps, others = mutator.rng, read(data), read(mutator.seed())
    if not steps or mutator.one_in(30):
        return mutator.flip(data)
    # Later steps are likelier, as damage to an early one ends the conversation.
    at = max(rng.randrange(len(steps)), rng.randrange(len(steps)))
    step, other = steps[at], rng.choice(others)
    match rng.randrange(12):
        case 0:
            del steps[at]
        case 1:
            steps.insert(rng.randint(0, len(steps)), step)
        case 2 | 3:
            steps.insert(at + 1, other._replace(who=rng.choice([step.who, other.who])))
        case 4:
            steps[at] = step._replace(who=rng.choice(steps).who)
        case 5:
            steps[at] = step._replace(how=rng.choice(list(How)))
        case 6:
            steps = [each._replace(cut=rng.randint(0, min(255, len(each.data)))) for each in steps]
        case _:
            steps[at] = step._replace(data=mutator.packed(step.data, other.data)[:0xFFFF])
    return write(steps)
