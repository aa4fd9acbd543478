"""Damages msgpack, mostly field by field, so that the damage gets past the unpacker."""

import copy
import math

import msgpack

_NUMBERS = [-1, 0, 1, 2, 3, 64, 255, 16384, 65536, 2**24, 2**31 - 1, 2**31, 2**32, 2**40, 2**62]
_NUMBERS += [2**63 - 1, 2**64 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 0.5, 1e308, -1e308, math.inf, math.nan]
_ODD = [None, True, False, "", "\0", "\ud800", "x" * 300, b"", [], {}, [0, 2**40], [[]]]
#: Beginnings of containers. A run of them nests deeply, and claims items that are not there.
_HEADS = [b"\x91", b"\x81\xa0", b"\xdc\x01\xff", b"\xdc\x0b\xb8", b"\xde\x04\x00\xa0"]


def pack(tree):
    return msgpack.packb(tree, unicode_errors="surrogatepass")


class Mutator:
    def __init__(self, rng, seeds, flip=None):
        """`flip` changes bytes blindly. libFuzzer has a better one than the default."""
        self.rng = rng
        self.flip = flip or self._flip
        self._seeds = seeds
        self._donors = []

    def seed(self):
        return self.rng.choice(self._seeds)

    def one_in(self, count):
        return self.rng.randrange(count) == 0

    def packed(self, data, other):
        """Damage a packed value. `other` is another, from which parts may be taken."""
        holder, donor = unpack(data), unpack(other)
        if holder is None or self.one_in(5):
            return self.flip(data)
        self._donors = [parent[key] for parent, key in _places(donor or [None])]
        places = _places(holder)
        if self.one_in(50):
            parent, key = self.rng.choice(places)
            parent[key] = "<run>"
            run = self.rng.choice(_HEADS) * self.rng.choice([30, 160, 500, 1000, 1020])
            return pack(holder[0]).replace(pack("<run>"), run + b"\0")
        for _ in range(self.rng.choice([1, 1, 1, 2, 3])):
            self._change(holder, *self.rng.choice(places))
        return pack(holder[0])

    def _change(self, holder, parent, key):
        rng, old = self.rng, parent[key]
        if self.one_in(4):
            new = rng.choice(rng.choice([_NUMBERS, _FLOATS, _ODD, self._donors]))
        else:
            new = self._akin(old)
        parent[key] = copy.deepcopy(new)
        if type(old) in (int, str) and self.one_in(4):  # a size or a dtype often appears twice
            for each, at in _places(holder):
                if type(each[at]) is type(old) and each[at] == old:
                    each[at] = copy.deepcopy(new)

    def _akin(self, old):
        rng = self.rng
        alike = [donor for donor in self._donors if type(donor) is type(old)]
        if alike and self.one_in(3):
            return rng.choice(alike)
        match old:
            case bool():
                return not old
            case int():
                return rng.choice([old // 2, old ^ 1, rng.randrange(5), rng.choice(_NUMBERS)])
            case float():
                return rng.choice(_FLOATS)
            case str():
                return self.flip(old.encode(errors="replace")).decode(errors="replace")
            case bytes():
                return rng.choice([self.flip(old), self.flip(old), b"", old * 2])
            case list():
                at = rng.randint(0, len(old))
                extra = rng.choice([[], [rng.choice(_NUMBERS)], old[at : at + 1], old[at:]])
                return old[:at] + extra + old[at + (not extra) :]
            case dict() if old:
                dropped = rng.choice(list(old))
                return {key: value for key, value in old.items() if key is not dropped}
        return rng.choice(self._donors)

    def _flip(self, data):
        rng = self.rng
        at = rng.randrange(min(len(data), rng.choice([16, 256, 1 << 16])) + 1)
        new = rng.choice([b"", b"\0", b"\xff", rng.randbytes(1), rng.randbytes(4)])
        return data[:at] + new + data[at + rng.choice([0, len(new), len(new), 1, len(data)]) :]


def unpack(data):
    """The value in a list of one, or None if it is malformed or too deep to take apart."""
    try:
        scanner = msgpack.Unpacker()  # first, or false lengths would fill the fuzzer's own memory
        scanner.feed(data)
        scanner.skip()
        holder = [msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogatepass")]
    except (ValueError, TypeError, msgpack.UnpackException):
        return None
    level = [holder]
    for _ in range(40):
        level = [each[key] for each in level for key in _keys(each)]
    return None if level else holder


def _keys(value):
    return range(len(value)) if type(value) is list else value if type(value) is dict else ()


def _places(holder):
    places = [(holder, 0)]
    for parent, key in places:
        places += [(parent[key], inner) for inner in _keys(parent[key])]
    return places
