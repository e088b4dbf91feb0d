"""HTTP content encodings. Decompression stops at a size limit, whatever the compression ratio."""

import zlib
from compression import zstd

import cramjam

from otelproc.pdata.protobuf import MalformedError, TooLargeError

_ZLIB_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15, "zlib": 15}
_MAX_MEMBERS = 64
_COMPRESSION_LEVEL = 1
_SNAPPY_FRAME_SIGNATURE = b"\xff\x06\x00\x00sNaPpY"


def _decompress_members(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Return the first `max_bytes` of the concatenated zlib, gzip or zstd streams in `body`."""
    members: list[bytes] = []
    remaining_bytes = max_bytes
    while body and remaining_bytes > 0:
        decompressor = (
            zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(_ZLIB_WINDOW_BITS[encoding])
        )
        members.append(decompressor.decompress(body, remaining_bytes))
        remaining_bytes -= len(members[-1])
        if remaining_bytes > 0 and not decompressor.eof:
            raise EOFError("the stream is truncated")
        if len(members) > _MAX_MEMBERS:
            raise EOFError(f"the stream has more than {_MAX_MEMBERS} members")
        body = decompressor.unused_data
    return b"".join(members)


def _decompress_snappy(body: bytes, max_bytes: int) -> bytes:
    """Decompress the framed or the raw format. The Collector names both `snappy`."""
    if body.startswith(_SNAPPY_FRAME_SIGNATURE):
        decompress_into = cramjam.snappy.decompress_into
        size_bound = 32 * len(body)
    else:
        decompress_into = cramjam.snappy.decompress_raw_into
        size_bound = cramjam.snappy.decompress_raw_len(body)
    buffer = bytearray(min(max_bytes, size_bound))
    try:
        size = decompress_into(body, buffer)
    except cramjam.DecompressionError:
        if len(buffer) < max_bytes:
            raise
        size = max_bytes
    return bytes(memoryview(buffer)[:size])


def decompress_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Raise MalformedError if `body` is invalid, and TooLargeError if the result exceeds `max_bytes`."""
    try:
        if encoding in _ZLIB_WINDOW_BITS or encoding == "zstd":
            body = _decompress_members(body, encoding, max_bytes + 1)
        elif encoding in ("snappy", "x-snappy-framed"):
            body = _decompress_snappy(body, max_bytes + 1)
        elif encoding not in ("", "identity"):
            raise MalformedError(
                f"unknown Content-Encoding {encoding[:20]!r}; use gzip, deflate, zstd or snappy"
            )
    except (zlib.error, zstd.ZstdError, cramjam.DecompressionError, EOFError) as error:
        raise MalformedError(f"the body is not valid {encoding}: {error}") from None
    if len(body) > max_bytes:
        raise TooLargeError(
            f"the body is larger than {max_bytes:,} bytes after decompression; send smaller batches"
        )
    return body


def compress_body(body: bytes, encoding: str) -> bytes:
    """Compress `body` with zstd, gzip or deflate. Return it unchanged for any other `encoding`."""
    if encoding == "zstd":
        return zstd.compress(body, _COMPRESSION_LEVEL)
    if encoding in _ZLIB_WINDOW_BITS:
        return zlib.compress(body, _COMPRESSION_LEVEL, _ZLIB_WINDOW_BITS[encoding])
    return body
