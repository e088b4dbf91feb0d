"""Decode the list in one of Slurm's replies in chunks, because decoding holds the GIL."""

import asyncio
import io
import re
from collections.abc import Buffer, Callable, Generator

import msgspec

_CHUNK_BYTES = 1 << 20
_LIST_START_PATTERN = rb'"%b"\s*:\s*\[(?=\s*\{\s*("\w+"))'

type Steps[Result] = Generator[None, None, Result]
"""A computation that yields between steps of a few milliseconds, and returns its result."""


def run_steps[Result](steps: Steps[Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: Result = stop.value
        return result


async def run_steps_cooperatively[Result](steps: Steps[Result]) -> Result:
    """Run `steps`, and yield to the event loop after each step."""
    try:
        while True:
            next(steps)
            await asyncio.sleep(0)
    except StopIteration as stop:
        result: Result = stop.value
        return result


def _is_top_level_list(prefix: bytes, key: str) -> bool:
    """Return whether `prefix` ends with the opening bracket of the top-level member `key`."""
    try:
        members = msgspec.json.decode(prefix + b"]}", type=dict[str, msgspec.Raw])
    except ValueError, RecursionError:
        return False
    return key in members and bytes(members[key]) == b"[]"


def consume_leading_records(body: bytes, key: str, consume_chunk: Callable[[bytes], None]) -> Steps[bytes]:
    """Pass the leading records of the list `key` to `consume_chunk`. Return `body` without those records.

    `consume_chunk` must decode its argument as a JSON array, and raise ValueError without side effects if it
    cannot. A chunk ends before an object with the same first key as the first record. If that object is not a
    record, the chunk is invalid JSON, and its records remain in the result.
    """
    list_start = re.compile(_LIST_START_PATTERN % key.encode()).search(body, endpos=1 << 16)
    if len(body) <= _CHUNK_BYTES or not list_start or not _is_top_level_list(body[: list_start.end()], key):
        return body
    separator_pattern = re.compile(rb"\}\s*(,)\s*\{\s*" + list_start[1])
    view = memoryview(body)
    offset = list_start.end()
    while separator := separator_pattern.search(body, offset + _CHUNK_BYTES):
        try:
            consume_chunk(b"".join((b"[", view[offset : separator.start(1)], b"]")))
        except ValueError, RecursionError:
            break
        offset = separator.end(1)
        yield
    return b"".join((view[: list_start.end()], view[offset:]))


class ConsumingBuffer(io.BytesIO):
    """Applies `consume_leading_records` to a reply while it arrives, so that it is never in memory whole."""

    def __init__(self, key: str, consume_chunk: Callable[[bytes], None]) -> None:
        super().__init__()
        self._key = key
        self._consume_chunk = consume_chunk
        self._retained_bytes = 0

    def write(self, data: Buffer, /) -> int:
        written_bytes = super().write(data)
        # The threshold doubles while nothing can be consumed, which keeps the total work linear.
        if self.tell() > 2 * max(_CHUNK_BYTES, self._retained_bytes):
            remainder = run_steps(consume_leading_records(self.getvalue(), self._key, self._consume_chunk))
            self.seek(0)
            self._retained_bytes = self.truncate(super().write(remainder))
        return written_bytes
