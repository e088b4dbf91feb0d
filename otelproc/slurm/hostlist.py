"""Expand and compress Slurm's hostlists.

Expansion preserves order and duplicates, because a job's n-th GRES entry belongs to its n-th host.
"""

import math
import re
from collections.abc import Iterable
from itertools import groupby, product

MAX_HOSTS = 200_000
_MAX_NAME_LENGTH = 255
_SEPARATORS = ", \t\r\n"
_NAME_PATTERN = re.compile(rf"(?:[^\[\]{_SEPARATORS}]++|\[[^\[\]]*+\])++")
_RANGE_PATTERN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


class HostlistError(ValueError):
    def __init__(self, text: str, reason: str) -> None:
        super().__init__(f"hostlist {text[:60]!r}: {reason}")


def _parse_ranges(text: str, bracket: str) -> list[tuple[range, int]]:
    """Return each range in `bracket` with its zero-padded width. `text` is used in error messages."""
    ranges = []
    for range_text in bracket.split(","):
        if not (match := _RANGE_PATTERN.fullmatch(range_text)):
            raise HostlistError(text, f"{range_text[:20]!r} is not a number or a range")
        low = int(match[1])
        high = int(match[2] or match[1])
        if high < low:
            raise HostlistError(text, f"the range {range_text} is descending")
        ranges.append((range(low, high + 1), len(match[1])))
    return ranges


def expand_hosts(text: str) -> list[str]:
    if _NAME_PATTERN.sub("", text).strip(_SEPARATORS):
        raise HostlistError(text, "the brackets are unbalanced or nested")
    hosts: list[str] = []
    for name in _NAME_PATTERN.findall(text):
        # Segments at even indices are literal text, and those at odd indices are the contents of brackets.
        segments = re.split(r"[\[\]]", name)
        if sum(map(len, segments[::2])) + len(segments) // 2 > _MAX_NAME_LENGTH:
            raise HostlistError(text, f"a name is longer than {_MAX_NAME_LENGTH} characters")
        brackets = [_parse_ranges(text, bracket) for bracket in segments[1::2]]
        host_count = math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets)
        if len(hosts) + host_count > MAX_HOSTS:
            raise HostlistError(text, f"it expands to more than {MAX_HOSTS:,} hosts")
        alternatives = [[segment] for segment in segments]
        alternatives[1::2] = [
            [f"{number:0{width}}" for numbers, width in ranges for number in numbers] for ranges in brackets
        ]
        hosts += map("".join, product(*alternatives))
    return hosts


def _format_ranges(numbers: Iterable[int], width: int) -> str:
    ranges = []
    # Consecutive numbers have the same difference from their index.
    for _, group in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *others = (number for _, number in group)
        ranges.append(f"{first:0{width}}-{others[-1]:0{width}}" if others else f"{first:0{width}}")
    return ",".join(ranges)


def compress_hosts(hosts: Iterable[str]) -> str:
    """Format `hosts` for display, sorted and without duplicates."""
    numbers_by_pattern: dict[tuple[str, int], set[int]] = {}
    for host in hosts:
        match = re.search(r"[0-9]{1,18}$", host)
        digits = match[0] if match else ""
        numbers_by_pattern.setdefault((host.removesuffix(digits), len(digits)), set()).add(int(digits or 0))
    names = []
    for (prefix, width), numbers in sorted(numbers_by_pattern.items()):
        suffix = _format_ranges(numbers, width) if width else ""
        names.append(f"{prefix}[{suffix}]" if len(numbers) > 1 else prefix + suffix)
    return ",".join(names)
