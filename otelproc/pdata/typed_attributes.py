"""Attributes whose values keep their OTLP types, and the Collector's hash and conversions of those values."""

import hashlib
import math
import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from otelproc.pdata.attributes import PairDecoder, format_any_value
from otelproc.pdata.protobuf import encode_delimited

type TypedAttributes = dict[str, bytes]
"""Maps each key to its encoded AnyValue."""

_INT64_RANGE = range(-(2**63), 2**63)
_GO_NAN: float = struct.unpack("<d", struct.pack("<Q", 0x7FF8_0000_0000_0001))[0]
_INTEGER_PATTERN = re.compile(r"[+-]?[0-9]+")
_DECIMAL_PATTERN = re.compile(r"[0-9_.eE+-]+")
_HEXADECIMAL_PATTERN = re.compile(r"[+-]?0x[0-9a-f.]+p[+-]?[0-9]+", re.IGNORECASE)
_INFINITY_PATTERN = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_HASH_FORMATS = {"bool_value": "?", "int_value": "<q", "double_value": "<d"}
"""The struct format in which a value of each non-string scalar type is hashed."""


def _decode_typed_pair(encoded: bytes) -> tuple[str, bytes]:
    pair = KeyValue.FromString(encoded)
    return pair.key, pair.value.SerializeToString()


_typed_decoder = PairDecoder(_decode_typed_pair)


def decode_typed_attributes(encoded: bytes, field_number: int) -> TypedAttributes:
    """Decode the KeyValue fields of `encoded` that have `field_number`, and skip all other fields."""
    return dict(_typed_decoder.decode_pairs(encoded, field_number))


@lru_cache(maxsize=256)
def _encode_key(key: str) -> bytes:
    return encode_delimited(1, key.encode())


def encode_typed_attributes(pairs: Iterable[tuple[str, bytes]], field_number: int) -> bytes:
    return b"".join(
        [
            encode_delimited(field_number, _encode_key(key) + encode_delimited(2, value))
            for key, value in pairs
        ]
    )


def encode_string(text: str) -> bytes:
    return encode_delimited(1, text.encode())


def decode_string(encoded: bytes) -> str | None:
    """Return the string in the AnyValue `encoded`, or None if it has another type."""
    value = AnyValue.FromString(encoded)
    return value.string_value if value.HasField("string_value") else None


def format_scalar(encoded: bytes) -> str | None:
    """Return the text of a string, boolean or number, or None if `encoded` has another type."""
    value = AnyValue.FromString(encoded)
    return format_any_value(value) if value.WhichOneof("value") in ("string_value", *_HASH_FORMATS) else None


def hash_value(encoded: bytes) -> bytes:
    """Return the hexadecimal SHA-256 digest of a scalar, or an empty string for another type."""
    value = AnyValue.FromString(encoded)
    field_name = value.WhichOneof("value")
    if field_name == "string_value":
        data = value.string_value.encode()
    elif field_name and field_name in _HASH_FORMATS:
        data = struct.pack(_HASH_FORMATS[field_name], getattr(value, field_name))
    else:
        return encode_string("")
    return encode_string(hashlib.sha256(data).hexdigest())


def convert_to_string(encoded: bytes) -> bytes:
    value = AnyValue.FromString(encoded)
    number = value.double_value
    if math.isinf(number):
        return encode_string("Infinity" if number > 0 else "-Infinity")
    if 0 < abs(number) < 1e-6 or abs(number) >= 1e21:
        return encode_string(repr(number).replace("e-0", "e-"))
    return encode_string(format_any_value(value))


def convert_to_int(encoded: bytes) -> bytes:
    """Return `encoded` as an integer, or unchanged if it is not a number in the range of int64."""
    value = AnyValue.FromString(encoded)
    field_name = value.WhichOneof("value")
    if field_name and (field_name in _HASH_FORMATS or _INTEGER_PATTERN.fullmatch(value.string_value)):
        with suppress(ValueError, OverflowError):
            if (number := int(getattr(value, field_name))) in _INT64_RANGE:
                return AnyValue(int_value=number).SerializeToString()
    return encoded


def _parse_double(text: str) -> float | None:
    """Parse `text` as Go's strconv.ParseFloat does, which rejects whitespace and overflow."""
    if text.lower() == "nan":
        return _GO_NAN
    with suppress(ValueError, OverflowError):
        if _HEXADECIMAL_PATTERN.fullmatch(text):
            return float.fromhex(text)
        if _INFINITY_PATTERN.fullmatch(text) or (
            _DECIMAL_PATTERN.fullmatch(text) and math.isfinite(float(text))
        ):
            return float(text)
    return None


def convert_to_double(encoded: bytes) -> bytes:
    """Return `encoded` as a double, or unchanged if it is not a number."""
    value = AnyValue.FromString(encoded)
    field_name = value.WhichOneof("value")
    if field_name and field_name in _HASH_FORMATS:
        return AnyValue(double_value=float(getattr(value, field_name))).SerializeToString()
    number = _parse_double(value.string_value)
    return encoded if number is None else AnyValue(double_value=number).SerializeToString()
