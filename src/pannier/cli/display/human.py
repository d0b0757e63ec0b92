"""Sizes and times in the words of Ollama's tables, which scripts read."""

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_YEAR = 365 * _DAY


def size(count: int) -> str:
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "KB")):
        if (value := count / 10**power) >= 1:
            return f"{int(value)} {unit}" if value >= 10 or value.is_integer() else f"{value:.1f} {unit}"
    return f"{count} B"


def span(seconds: float) -> str:
    if seconds < 1:
        return "Less than a second"
    if seconds < _MINUTE:
        return "1 second" if seconds < 2 else f"{int(seconds)} seconds"
    if seconds < _HOUR:
        return "About a minute" if seconds < 2 * _MINUTE else f"{int(seconds // _MINUTE)} minutes"
    hours = int(seconds / _HOUR + 0.5)
    if hours < 48:
        return "About an hour" if hours == 1 else f"{hours} hours"
    days = hours // 24
    for limit, length, unit in ((14, 1, "days"), (60, 7, "weeks"), (730, 30, "months")):
        if days < limit:
            return f"{days // length} {unit}"
    return f"{days // 365} years"


def age(seconds: float) -> str:
    return f"{span(seconds)} ago" if seconds > -1 else f"{span(-seconds)} from now"


def until(seconds: float) -> str:
    if seconds < 0:
        return "Stopping..."
    return "Forever" if seconds > 20 * _YEAR else f"{span(seconds)} from now"


def processor(total_bytes: int, gpu_bytes: int) -> str:
    if gpu_bytes == 0:
        return "100% CPU"
    if gpu_bytes > total_bytes:
        return "Unknown"
    if gpu_bytes == total_bytes:
        return "100% GPU"
    on_cpu = round(100 * (total_bytes - gpu_bytes) / total_bytes)
    return f"{on_cpu}%/{100 - on_cpu}% CPU/GPU"


def duration(nanoseconds: int) -> str:
    """Write a time as Go does: `850µs`, `1.25s`, `2m3.5s`."""
    if nanoseconds == 0:
        return "0s"
    if nanoseconds < 10**9:
        power, unit = (6, "ms") if nanoseconds >= 10**6 else (3, "µs") if nanoseconds >= 10**3 else (0, "ns")
        return _decimal(nanoseconds, power) + unit
    minutes, rest = divmod(nanoseconds, 60 * 10**9)
    hours = f"{minutes // 60}h" if minutes >= 60 else ""
    return hours + (f"{minutes % 60}m" if minutes else "") + _decimal(rest, 9) + "s"


def _decimal(count: int, power: int) -> str:
    whole, fraction = divmod(count, 10**power)
    return f"{whole}.{fraction:0{power}d}".rstrip("0").removesuffix(".")
