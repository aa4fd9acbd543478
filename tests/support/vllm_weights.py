"""Weights of every awkward kind, and a way to compare them bit for bit."""

import math

import torch

#: Those that vLLM cannot receive unpacked.
PACKED_ONLY = (torch.bool, torch.int16, torch.complex64, torch.complex128, torch.float8_e5m2)


def noise(seed, dtype, *shape):
    """Any bit pattern, NaNs included."""
    generator = torch.Generator().manual_seed(seed)
    top = 2 if dtype is torch.bool else 256
    count = math.prod(shape)
    raw = torch.randint(top, (count + 1, dtype.itemsize), generator=generator, dtype=torch.uint8)
    return raw.view(dtype)[:count].view(shape)


def awkward(packed, seed=0):
    """With a bucket of 1 KiB, some share one, some fill one and some exceed one."""
    tied = noise(seed, torch.float32, 6, 4)
    weights = {
        "empty.first": noise(seed, torch.float32, 0),
        "embed": tied,
        "three.halves": noise(seed, torch.bfloat16, 3),
        "after.odd": noise(seed + 1, torch.float32, 4),
        "one.byte": noise(seed, torch.int8, 1),
        "empty.after.odd": noise(seed, torch.float64, 3, 0),
        "scalar": noise(seed, torch.int64),
        "transposed": noise(seed, torch.float16, 5, 7).t(),
        "strided": noise(seed, torch.int32, 20)[1::3],
        "expanded": noise(seed, torch.float32, 3).expand(4, 3),
        "fp8": noise(seed, torch.float8_e4m3fn, 3, 5).t(),
        "fills": noise(seed, torch.uint8, 1024),
        "large": torch.nn.Parameter(noise(seed, torch.bfloat16, 301, 233)),
        "empty.alone": noise(seed, torch.float16, 0, 2),
        "large.transposed": noise(seed, torch.float32, 40, 50).t(),
        "höhe": noise(seed, torch.float64, 2),
        "head": tied,
    }
    if packed:
        weights |= {str(dtype): noise(seed, dtype, 3) for dtype in PACKED_ONLY}
        weights["conjugate"] = torch.tensor([1 + 2j, 3 - 4j]).conj()
    return weights | {"odd.last": noise(seed, torch.int8, 5), "empty.last": torch.empty(0)}


def through_one_buffer(weights):
    """A lazy source that overwrites each tensor with the next."""
    scratch = torch.empty(max(tensor.nbytes for tensor in weights.values()), dtype=torch.uint8)
    for name, dtype, shape, raw in fingerprints(weights.items()):
        scratch.fill_(0xAB)
        scratch.numpy()[: len(raw)] = memoryview(raw)
        yield name, scratch[: len(raw)].view(dtype).view(shape)


def fingerprints(pairs):
    def raw(tensor):
        tensor = tensor.detach().cpu().resolve_conj()
        if not tensor.numel():
            return b""
        return tensor.unsqueeze(-1).view(torch.uint8).numpy().tobytes()

    return [(name, each.dtype, tuple(each.shape), raw(each)) for name, each in pairs]
