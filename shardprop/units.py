"""Bytes, seconds and types, to and from text."""

from __future__ import annotations

import math
import re
from numbers import Real

from shardprop.errors import ShardingError

_PREFIXES = "KMGT"


def parse_bytes(amount: int | float | str, option: str) -> int:
    """A count of bytes from a number or from text such as "60GiB" or "80 GB"."""
    if isinstance(amount, Real) and not isinstance(amount, bool) and 0 <= amount < math.inf:
        return int(amount)
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", str(amount).upper())
    if not match:
        raise ShardingError(
            f'{option}={amount!r} is not a size. Give a number of bytes, or text such as "60GiB".'
        )
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def show_bytes(count: float) -> str:
    power = min(int(math.log2(max(count, 1))) // 10, len(_PREFIXES))
    if not power:
        return f"{count:.0f} B"
    scaled = count / 1024**power
    return f"{scaled:.{2 if scaled < 10 else 1}f} {_PREFIXES[power - 1]}iB"


def show_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def show_flops(flops: float) -> str:
    power = min(int(math.log10(max(flops, 1))) // 3, 5)
    return f"{flops / 1000**power:.3g} {' KMGTP'[power].strip()}FLOP"


def short_dtype(dtype: object) -> str:
    text = str(dtype).replace("bfloat", "bf").replace("float", "f").replace("complex", "c")
    return text.replace("uint", "u").replace("int", "i") if dtype is not None else "ref"
