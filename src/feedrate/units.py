"""Times, sizes and counts, as people type them and as they read them."""

import math
import re
from collections.abc import Mapping
from numbers import Integral, Real

from feedrate.errors import InputError

_SECONDS = {"": 1, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-zµ]*)\s*")


def parse_seconds(value: float | str, name: str, *, allow_zero: bool = False) -> float:
    """Parse a number of seconds, or text such as "50ms". `name` is the option, for errors."""
    seconds = _parse(value, _SECONDS)
    if seconds is None or (seconds == 0 and not allow_zero):
        raise InputError(f"{name} must be a time above 0, such as 0.05, 50ms or 2min: {value!r}")
    return seconds


def parse_bytes(value: float | str, name: str) -> int:
    """Parse a number of bytes, or text such as "50GB" (decimal) or "2GiB" (binary)."""
    size = _parse(value, _BYTES)
    if size is None or size < 1:
        raise InputError(f"{name} must be a size above 0, such as 500MB or 4GiB: {value!r}")
    return round(size)


def parse_share(text: str, name: str) -> float:
    """Parse a share below 1, from "10%" or "0.1"."""
    number = _parse(text.strip().removesuffix("%"), {"": 0.01 if "%" in text else 1})
    if number is None or number >= 1:
        raise InputError(f"{name} must be a share below 100%, such as 10% or 0.1: {text!r}")
    return number


def parse_count(text: str, name: str, most: int, word: str = "") -> int:
    """Parse a whole number from 1 to `most`. `word` is what else the option takes, for errors."""
    digits = text.strip().replace("_", "")
    if not (digits.isdecimal() and len(digits) < 20 and 1 <= int(digits) <= most):
        other = f", or {word}" if word else ""
        raise InputError(f"{name} takes whole numbers from 1 to {most:,}{other}: {text!r}")
    return int(digits)


def checked_integer(value: object, name: str, least: int) -> int:
    """Check an argument that must be a whole number, of Python's or of NumPy's."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more: {value!r}")
    return int(value)


def parse_counts(text: str, name: str, most: int = 10**7, word: str = "") -> tuple[int, ...]:
    return tuple(sorted({parse_count(part, name, most, word) for part in text.split(",")}))


def _parse(value: object, units: Mapping[str, float]) -> float | None:
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(value.lower())
        if not match or match[2] not in units:
            return None
        value = float(match[1]) * units[match[2]]
    if isinstance(value, bool) or not isinstance(value, Real):
        return None
    return float(value) if 0 <= float(value) < math.inf else None


def format_seconds(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def format_large(number: float) -> str:
    """Return three digits and a suffix, such as "412M"."""
    for suffix in ("", "k", "M"):
        if number < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:,.3g}G"


def format_count(count: int, noun: str) -> str:
    """Return "1 class" or "1,000 classes"."""
    plural = noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"
