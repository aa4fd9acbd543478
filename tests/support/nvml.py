"""A stand-in for NVML."""

import os
from dataclasses import dataclass, field

import pynvml

ALLOWED = sorted(os.sched_getaffinity(0))


@dataclass
class Card:
    uuid: str
    cpus: list | None = None
    model: str = "H100"
    denied: bool = False
    #: By slot, or None with MIG off.
    instances: dict | None = None
    numbers: tuple = (0, 0)


@dataclass
class Nvml:
    cards: list = field(default_factory=list)
    driver: str = "580.65.06"
    users: int = 0
    NVMLError = pynvml.NVMLError

    def nvmlInit(self):
        _given(self.driver, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlSystemGetDriverVersion(self):
        return self.driver

    def nvmlDeviceGetCount(self):
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        card = self.cards[index]
        return _given(None if card.denied else card, pynvml.NVML_ERROR_NO_PERMISSION)

    def nvmlDeviceGetUUID(self, card):
        return card.uuid

    def nvmlDeviceGetName(self, card):
        return card.model

    def nvmlDeviceGetCpuAffinity(self, card, words):
        cpus = _given(card.cpus, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [sum(1 << cpu % 64 for cpu in cpus if cpu // 64 == word) for word in range(words)]

    def nvmlDeviceGetMigMode(self, card):
        _given(card.instances, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [1, 1]

    def nvmlDeviceGetMaxMigDeviceCount(self, card):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, card, slot):
        return _given(card.instances.get(slot), pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetGpuInstanceId(self, card):
        return card.numbers[0]

    def nvmlDeviceGetComputeInstanceId(self, card):
        return card.numbers[1]


def _given(value, code):
    if value is None:
        raise pynvml.NVMLError(code)
    return value
