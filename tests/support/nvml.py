"""A stand-in for the driver's libnvidia-ml, behind the real nvidia-ml-py.

Its functions have the C library's names and arguments, so a wrong call fails as it would there.
"""

from dataclasses import dataclass, field

import pynvml

GIB = 2**30


@dataclass
class Card:
    load: int = 97
    used: int = 60 * GIB
    celsius: int = 71
    milliwatts: int = 612_400
    reasons: int = 0
    uncorrected: int = 0
    errors: dict = field(default_factory=dict)  # By function, or "" for all: what it returns.


class Driver:
    def __init__(self, monkeypatch, cards):
        self.cards = cards
        monkeypatch.setattr(pynvml, "nvmlLib", self)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def nvmlInitWithFlags(self, flags):
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.cards)
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, device):
        device._obj.card = self.cards[index.value]
        return device._obj.card.errors.get("handle", 0)

    def nvmlDeviceGetUtilizationRates(self, device, rates):
        return _answer(device, "load", rates, gpu=device.card.load, memory=1)

    def nvmlDeviceGetMemoryInfo(self, device, memory):
        used = device.card.used
        return _answer(device, "memory", memory, total=80 * GIB, used=used, free=80 * GIB - used)

    def nvmlDeviceGetTemperature(self, device, sensor, celsius):
        assert sensor.value == 0
        return _answer(device, "temperature", celsius, value=device.card.celsius)

    def nvmlDeviceGetPowerUsage(self, device, milliwatts):
        return _answer(device, "power", milliwatts, value=device.card.milliwatts)

    def nvmlDeviceGetCurrentClocksEventReasons(self, device, reasons):
        return _answer(device, "reasons", reasons, value=device.card.reasons)

    def nvmlDeviceGetTotalEccErrors(self, device, error_type, counter_type, count):
        is_wanted = (error_type.value, counter_type.value) == (1, 0)  # Uncorrected, and volatile.
        return _answer(device, "ecc", count, value=device.card.uncorrected if is_wanted else 999)


def _answer(device, name, pointer, **fields):
    for attribute, value in fields.items():
        setattr(pointer._obj, attribute, value)
    return device.card.errors.get(name) or device.card.errors.get("", 0)
