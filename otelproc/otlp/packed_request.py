"""An OTLP request as its distinct parts, which is how the sending queue stores it.

The metrics of a scrape repeat the same attributes, as do log records and spans, so the parts are about a
quarter of the request's size. That saves most of the time to compress and decompress it. Records of release
0.1.0 are plain requests.
"""

from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np

from otelproc.otlp.template import EncodingTemplate
from otelproc.runtime.arrays import WordArray, concatenate_indices, join_and_scatter

_VERSION_PREFIX = b"\x70\x02"
"""A protobuf field with a number that no OTLP request has."""


class PackedRequest(msgspec.Struct, array_like=True, gc=False):
    """The request is each prefix followed by its block, with the words written over the result."""

    prefixes: list[bytes]
    blocks: list[bytes]
    block_indices: bytes
    """For each prefix, an index into `blocks`, as a 32-bit integer."""
    word_steps: bytes
    """For each word, the distance from the previous word's offset, as a 32-bit integer."""
    words: bytes

    @classmethod
    def from_templates(cls, templates: Sequence[EncodingTemplate], words: Sequence[WordArray]) -> Self:
        prefixes: list[bytes] = []
        blocks: list[bytes] = []
        first_block_indices = []
        scope_offsets = []
        end_offset = 0
        for template in templates:
            layout = template.layout
            first_prefix_index = len(prefixes)
            prefixes += layout.prefixes
            prefixes[first_prefix_index] = (
                template.field_header + template.resource_header + layout.prefixes[0]
            )
            first_block_indices.append(len(blocks))
            blocks += template.build_blocks()
            end_offset += template.size_bytes
            scope_offsets.append(end_offset - layout.size_bytes)
        block_indices = concatenate_indices(
            [template.layout.block_indices for template in templates], np.array(first_block_indices)
        )
        word_offsets = concatenate_indices(
            [template.layout.word_offsets for template in templates], np.array(scope_offsets)
        )
        return cls(
            prefixes,
            blocks,
            block_indices.astype("<i4").tobytes(),
            np.diff(word_offsets, prepend=0).astype("<i4").tobytes(),
            np.concatenate(words).tobytes(),
        )

    def to_request(self) -> bytes:
        fragments = self.prefixes * 2
        fragments[0::2] = self.prefixes
        fragments[1::2] = map(self.blocks.__getitem__, np.frombuffer(self.block_indices, "<i4").tolist())
        word_offsets = np.frombuffer(self.word_steps, "<i4").cumsum()
        return join_and_scatter(fragments, [(word_offsets, np.frombuffer(self.words, np.uint64))])

    def to_record(self) -> bytes:
        return _VERSION_PREFIX + msgspec.msgpack.encode(self)


def unpack_record(record: bytes) -> bytes:
    """Return the OTLP request that a record of the sending queue represents."""
    if not record.startswith(_VERSION_PREFIX):
        return record
    return msgspec.msgpack.decode(memoryview(record)[len(_VERSION_PREFIX) :], type=PackedRequest).to_request()
