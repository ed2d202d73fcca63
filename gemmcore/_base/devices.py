"""The few things that the core asks of a device, for any vendor."""

import contextlib
import functools
import platform
from collections.abc import Callable

import torch

from gemmcore._base.errors import SpecError


def is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def present_devices() -> list[torch.device]:
    """The accelerators, then the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return [torch.device("cpu")]
    indices = range(torch.accelerator.device_count())
    return [*(torch.device(accelerator.type, index) for index in indices), torch.device("cpu")]


def resolve_device(name: torch.device | str | None = None) -> torch.device:
    """The device of that name, with its index; by default the current accelerator, or else the CPU."""
    present = present_devices()
    try:
        device = torch.device(present[0].type if name is None else name)
    except RuntimeError:
        device = None
    if device is not None and device.type == "cpu":
        return torch.device("cpu")
    if device is not None and device.type == present[0].type and device.index is None:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    if device is None or device not in present:
        raise SpecError(f"device is {str(name)!r}; this machine has {', '.join(map(str, present))}")
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({platform.machine()})"


def is_one_of_several(device: torch.device) -> bool:
    """Whether another device of its kind could be the current one."""
    return is_accelerator(device) and torch.accelerator.device_count() > 1


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if is_one_of_several(device):
        return torch.accelerator.device_index(device.index)
    return contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being captured into a graph."""
    with made_current(device):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def allocator(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Makes empty tensors while the device is current. Inductor's way is twice as quick."""
    if quick := getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None):
        return functools.partial(quick, shape, torch.empty(shape, device="meta").stride(), dtype)
    return functools.partial(torch.empty, shape, dtype=dtype, device=device)


def synchronize(device: torch.device) -> None:
    """Wait for the device's current stream."""
    if is_accelerator(device):
        torch.accelerator.current_stream(device).synchronize()
