"""A host's NVIDIA GPUs, read through NVML, which needs no CUDA context and waits for no kernel."""

from collections.abc import Callable
from typing import Any

import pynvml as nvml

from runfold.core.stored.system import GpuReading

# The other reasons are no trouble: an idle GPU, or clocks that somebody has chosen.
_THROTTLES = {
    "heat": nvml.nvmlClocksEventReasonSwThermalSlowdown
    | nvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power": nvml.nvmlClocksEventReasonSwPowerCap | nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "hardware": nvml.nvmlClocksEventReasonHwSlowdown,
}
# A GPU or a driver that lacks a sensor is in order, and so is a GPU that is another job's.
_NO_TROUBLE = (
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_NO_PERMISSION,
)


def count_gpus() -> int:
    """Starts NVML, which then stays up: the script may use it too, and starting it is slow."""
    try:
        nvml.nvmlInit()
        return int(nvml.nvmlDeviceGetCount())
    except nvml.NVMLError:  # There is no driver.
        return 0


def read_gpus(count: int) -> list[GpuReading]:
    return [reading for index in range(count) if (reading := _read(index))]


def _read(index: int) -> GpuReading | None:
    gpu = GpuReading(index)

    def ask(call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except nvml.NVMLError as error:
            if error.value not in _NO_TROUBLE:
                gpu.error = str(error)
            return None

    if (device := ask(nvml.nvmlDeviceGetHandleByIndex, index)) is None:
        return gpu if gpu.error else None
    if (rates := ask(nvml.nvmlDeviceGetUtilizationRates, device)) is not None:
        gpu.load_percent = rates.gpu
    if (memory := ask(nvml.nvmlDeviceGetMemoryInfo, device)) is not None:
        gpu.memory_used_bytes, gpu.memory_total_bytes = memory.used, memory.total
    # Its successor, nvmlDeviceGetTemperatureV, is missing from many drivers that are in use.
    gpu.temperature_c = ask(nvml.nvmlDeviceGetTemperature, device, nvml.NVML_TEMPERATURE_GPU)
    if (milliwatts := ask(nvml.nvmlDeviceGetPowerUsage, device)) is not None:
        gpu.power_w = round(milliwatts / 1000)
    if (reasons := ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, device)) is not None:
        gpu.throttled = [name for name, bits in _THROTTLES.items() if reasons & bits]
    uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    gpu.ecc_errors = ask(nvml.nvmlDeviceGetTotalEccErrors, device, *uncorrected)
    return gpu
