"""Decompression of request bodies."""

import gzip
import zlib
from compression import zstd

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otelproc.otlp.compression import decompress_body
from otelproc.pdata.protobuf import MalformedError, TooLargeError

COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}


CASES = {
    "encoding": st.sampled_from(list(COMPRESSORS)),
    "data": st.binary(min_size=2, max_size=3000),
    "member_count": st.integers(1, 3),
}


@given(**CASES)
def test_body_at_the_size_limit_is_decompressed(encoding, data, member_count):
    body = COMPRESSORS[encoding](data) * member_count
    assert decompress_body(body, encoding, len(data) * member_count) == data * member_count


@given(**CASES)
def test_body_above_the_size_limit_is_rejected(encoding, data, member_count):
    body = COMPRESSORS[encoding](data) * member_count
    with pytest.raises(TooLargeError):
        decompress_body(body, encoding, len(data) * member_count - 1)


@given(**CASES)
def test_truncated_body_is_rejected(encoding, data, member_count):
    body = COMPRESSORS[encoding](data) * member_count
    with pytest.raises(MalformedError):
        decompress_body(body[:-1], encoding, 1 << 20)
