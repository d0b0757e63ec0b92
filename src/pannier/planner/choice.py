"""Which devices a model may use, and in what groups to try them."""

from collections.abc import Iterator, Sequence

from pannier.errors import InvalidRequestError
from pannier.planner.plan import HOST, Device, LoadOptions

MOST_DEVICES = 14  # ggml schedules 16 backends, of which the CPU and its BLAS are two


def allowed(devices: Sequence[Device], options: LoadOptions) -> list[Device]:
    """The devices that the options leave, without the host."""
    chosen = [device for device in devices if device.id != HOST]
    if options.gpu_layers == 0:
        return []
    if options.main_gpu is not None and chosen:
        if not 0 <= options.main_gpu < len(chosen):
            raise InvalidRequestError(f"main_gpu is {options.main_gpu}, but the devices are 0 to {len(chosen) - 1}")
        chosen = [chosen[options.main_gpu]]
    if options.devices is not None:
        named = {_named(devices, name).id for name in options.devices}
        chosen = [device for device in chosen if device.id in named]
    return chosen


def _named(devices: Sequence[Device], name: str) -> Device:
    for device in devices:
        if name.lower() in (device.id.lower(), device.name.lower()):
            return device
    names = ", ".join(device.name for device in devices)
    raise InvalidRequestError(f"the model's settings name the device {name!r}; choose among {names}")


def room(device: Device) -> int:
    return device.free_bytes - device.reserve_bytes


def ranked(devices: Sequence[Device]) -> list[Device]:
    """Those with any room: this machine's before workers, then the fastest, then the roomiest."""
    usable = (device for device in devices if room(device) > 0 and not device.problem)
    return sorted(usable, key=lambda device: (*pace(device), -room(device)))[:MOST_DEVICES]


def pace(device: Device) -> tuple[bool, int]:
    """Sorts fast devices first."""
    return device.kind == "worker", -device.speed


def groups(devices: Sequence[Device], *, spread: bool) -> Iterator[list[Device]]:
    """Groups of ranked devices, the smallest first. A worker joins only when this machine's own are not enough."""
    local = [device for device in devices if device.kind != "worker"]
    for members in () if spread else (local, devices):
        yield from ([device] for device in members)
        for count in range(2, len(members) + 1):
            roomiest = sorted(members, key=room, reverse=True)[:count]
            yield list(members[:count])
            yield [device for device in members if device in roomiest]
    if spread and devices:
        yield list(devices)
