"""Random layouts of random models, which every rank can work out from the seed alone."""

import itertools
import random

import torch

from stateless_pg.weights import Slice

SHAPES = [(), (7,), (0, 3), (5, 9), (33, 64), (4, 6, 5), (1, 130), (300, 257)]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float64, torch.int16, torch.bool]


def cuts(rng, size):
    """Some may be empty."""
    points = sorted(rng.randint(0, size) for _ in range(rng.choice([0, 0, 1, 2, 3])))
    return [slice(a, b) for a, b in itertools.pairwise([0, *points, size])]


def tiles(rng, shape):
    return list(itertools.product(*(cuts(rng, size) for size in shape)))


def room_for(rng, values):
    """Its values in memory of any strides."""
    if values.dim() == 2 and rng.random() < 0.3:
        return values.T.contiguous().T
    if values.dim() and rng.random() < 0.3:
        return torch.stack([values, values], -1)[..., 0]
    return values.clone()


def value_of(rng, whole, boxes):
    if len(boxes) == 1 and whole[boxes[0]].shape == whole.shape and rng.random() < 0.7:
        return room_for(rng, whole)
    return [Slice(room_for(rng, whole[b]), whole.shape, [s.start for s in b]) for b in boxes]


def views(value, whole):
    """Each of a value's tensors, with what it must equal."""
    if isinstance(value, torch.Tensor):
        return [(value, whole)]
    return [
        (s.tensor, whole[tuple(map(lambda o, n: slice(o, o + n), s.offsets, s.tensor.shape))])
        for s in value
    ]


class Job:
    def __init__(self, seed, senders, receivers, cast=False):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.wholes, self.wanted = {}, {}
        self.sources = [{} for _ in range(senders)]
        self.targets = [{} for _ in range(receivers)]
        for number in range(10):
            name, shape, dtype = f"w{number}", rng.choice(SHAPES), rng.choice(DTYPES)
            whole = self.wholes[name] = (torch.randn(shape, generator=generator) * 9).to(dtype)
            held = [[] for _ in range(senders)]
            for box in tiles(rng, shape):
                # Every rank has some of the first, as an empty source is refused.
                count = rng.choice([1, 1, rng.randint(1, senders)]) if number else senders
                for rank in rng.sample(range(senders), count):
                    held[rank].append(box)
            for source, boxes in zip(self.sources, held, strict=True):
                source |= {name: value_of(rng, whole, boxes)} if boxes else {}
            count = rng.randint(1, receivers) if number else receivers
            for rank in rng.sample(range(receivers), count):
                floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
                own = rng.choice(floats) if cast and dtype.is_floating_point else dtype
                boxes = tiles(rng, shape)
                boxes = rng.sample(boxes, rng.randint(1, min(3, len(boxes))))
                self.targets[rank][name] = value_of(rng, torch.zeros_like(whole, dtype=own), boxes)

    def check(self, rank):
        """Returns the bytes that must have travelled to that receiver."""
        nbytes = 0
        for name, value in self.targets[rank].items():
            for got, expected in views(value, self.wholes[name]):
                assert torch.equal(got, expected.to(got.dtype)), name
                nbytes += got.numel() * min(got.itemsize, expected.itemsize)
        return nbytes
