"""The GPUs that CUDA would show a new process, worked out from NVML and the environment."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pynvml

#: Older drivers show a process one MIG instance at most.
_FIRST_DRIVER_WITH_SEVERAL_INSTANCES = 570
_MAX_CPUS = 8192
_WORD_BITS = 64
_UUID_LENGTH = 36


class Gpu(NamedTuple):
    """A whole GPU, or a MIG instance of one."""

    #: What `CUDA_VISIBLE_DEVICES` may call it. The first is its UUID.
    names: tuple[str, ...]
    model: str
    #: The CPUs nearest to it, where NVML knows.
    cpus: frozenset[int]
    #: For an instance: its parent's UUID and its GPU instance's number.
    part: tuple[str, int] | None = None
    #: For a whole GPU: its instances, or None if MIG is off.
    instances: tuple[Gpu, ...] | None = None


class Survey(NamedTuple):
    #: The driver's version, or None with no driver.
    driver: str | None
    #: In CUDA's numbering.
    visible: list[Gpu]
    #: False if CUDA may number them otherwise, by its guess at their speed.
    order_known: bool = True
    problem: str | None = None


def survey() -> Survey:
    """Nothing is cached, so each call follows the environment as it is now."""
    try:
        with _nvml():
            driver = _text(pynvml.nvmlSystemGetDriverVersion())
            present = list(_present())
    except pynvml.NVMLError as error:
        return Survey(None, [], problem=f"NVML: {error}")
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = present if setting is None else _select(setting, present)
    order_known = (
        len({gpu.model for gpu in present}) < 2
        or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or (setting or "").startswith(("GPU-", "MIG-"))
    )
    return Survey(driver, _with_mig(chosen, driver), order_known)


def _select(setting: str, present: Sequence[Gpu]) -> list[Gpu]:
    """The list ends at the first entry that names nothing, and a repeat spoils all of it."""
    by_uuid = setting.startswith(("GPU-", "MIG-"))
    chosen: list[Gpu] = []
    for entry in setting.split(","):
        gpu = _by_uuid(entry, present) if by_uuid else _by_index(entry, present)
        if gpu is None:
            break
        if gpu in chosen:
            return []
        chosen.append(gpu)
    return chosen


def _by_index(entry: str, present: Sequence[Gpu]) -> Gpu | None:
    """As by C's strtoul: spaces and a sign may lead, and anything may follow."""
    number = re.match(r"\s*[+-]?\d{1,18}", entry, re.ASCII)
    return present[int(number[0])] if number and 0 <= int(number[0]) < len(present) else None


def _by_uuid(entry: str, present: Sequence[Gpu]) -> Gpu | None:
    """Any start of a UUID will do, if only one has it. Anything may follow a whole one."""
    kind, start = entry[:4], entry[4:].rstrip().lower()
    start = start[:_UUID_LENGTH] if kind == "GPU-" else start
    if kind not in ("GPU-", "MIG-") or not start:
        return None
    matches = [
        gpu
        for whole in present
        for gpu in (whole, *(whole.instances or ()))
        if any(name.startswith(kind) and name[4:].lower().startswith(start) for name in gpu.names)
    ]
    return matches[0] if len(matches) == 1 else None


def _with_mig(chosen: Sequence[Gpu], driver: str) -> list[Gpu]:
    """Instances hide every whole GPU, and only one of each GPU instance is shown."""
    parts: dict[tuple[str, int], Gpu] = {}
    for gpu in chosen:
        for each in gpu.instances or (gpu,):
            if each.part:
                parts.setdefault(each.part, each)
    if not parts:
        return [gpu for gpu in chosen if gpu.instances is None]
    several = int(driver.partition(".")[0]) >= _FIRST_DRIVER_WITH_SEVERAL_INSTANCES
    return list(parts.values())[: None if several else 1]


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()  # NVML counts these, so other users in the process are not disturbed
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _present() -> Iterator[Gpu]:
    for index in range(pynvml.nvmlDeviceGetCount()):
        # NVML counts a GPU that a cgroup denies, or that has fallen off the bus. CUDA does not.
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
            whole = Gpu((_text(uuid),), _text(model), _cpus_near(handle))
            yield whole._replace(instances=_instances(handle, whole))


def _instances(handle: Any, whole: Gpu) -> tuple[Gpu, ...] | None:
    try:
        if not pynvml.nvmlDeviceGetMigMode(handle)[0]:
            return None
    except pynvml.NVMLError:
        return None
    found = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError):  # an empty slot
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            number = pynvml.nvmlDeviceGetGpuInstanceId(instance)
            compute = pynvml.nvmlDeviceGetComputeInstanceId(instance)
            by_path = f"MIG-{whole.names[0]}/{number}/{compute}"
            names = _text(pynvml.nvmlDeviceGetUUID(instance)), by_path
            found.append(whole._replace(names=names, part=(whole.names[0], number)))
    return tuple(found)


def _cpus_near(handle: Any) -> frozenset[int]:
    try:
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, _MAX_CPUS // _WORD_BITS)
    except pynvml.NVMLError:
        return frozenset()
    mask = sum(word << (place * _WORD_BITS) for place, word in enumerate(words))
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
