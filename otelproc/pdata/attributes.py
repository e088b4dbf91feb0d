"""Conversion between encoded OTLP attribute lists and string key-value pairs."""

import base64
import json
import math
from collections.abc import Callable, Container, Iterable
from decimal import Decimal
from functools import lru_cache

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from otelproc.pdata.protobuf import build_message_classes, encode_delimited, iter_fields

_MAX_CACHED_PAIR_BYTES = 256
_MAX_CACHED_PAIRS = 4096
_MESSAGE_CLASSES = build_message_classes(
    "lists",
    {f"List{field_number}": [f"repeated bytes pairs {field_number}"] for field_number in range(1, 16)},
)
_LIST_CLASSES = dict(enumerate(_MESSAGE_CLASSES.values(), 1))


def format_decimal(number: float) -> str:
    """Return the shortest decimal without an exponent, as Go formats attribute values and bucket bounds."""
    if math.isnan(number):
        return "NaN"
    if math.isinf(number):
        return "+Inf" if number > 0 else "-Inf"
    return format(Decimal(repr(number)), "f").removesuffix(".0")


def _convert_to_python(value: AnyValue) -> object:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_convert_to_python(item) for item in value.array_value.values]
        case "kvlist_value":
            return {pair.key: _convert_to_python(pair.value) for pair in value.kvlist_value.values}
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
        case scalar_field:
            return getattr(value, scalar_field)


def format_any_value(value: AnyValue) -> str:
    python_value = _convert_to_python(value)
    if python_value is None or isinstance(python_value, str):
        return python_value or ""
    if isinstance(python_value, float):
        return format_decimal(python_value)
    return json.dumps(python_value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def decode_pair(encoded: bytes) -> tuple[str, str]:
    pair = KeyValue.FromString(encoded)
    return pair.key, pair.value.string_value or format_any_value(pair.value)


class PairDecoder[Result](dict[bytes, Result | None]):
    """Applies `decode` to the pairs of attribute lists. It maps each recent encoded pair to its result."""

    def __init__(self, decode: Callable[[bytes], Result | None]) -> None:
        self._decode = decode

    def __missing__(self, encoded_pair: bytes) -> Result | None:
        result = self._decode(encoded_pair)
        if len(self) >= _MAX_CACHED_PAIRS:
            self.clear()
        if len(encoded_pair) <= _MAX_CACHED_PAIR_BYTES:
            self[encoded_pair] = result
        return result

    def decode_pairs(self, encoded: bytes, field_number: int) -> tuple[Result, ...]:
        """Return the results, except None, for the KeyValue fields of `encoded` that have `field_number`."""
        encoded_pairs = _LIST_CLASSES[field_number].FromString(encoded).pairs[:]
        return tuple(filter(None, map(self.__getitem__, encoded_pairs)))


_plain_decoder = PairDecoder(decode_pair)


def decode_attributes(encoded: bytes, field_number: int) -> dict[str, str]:
    """Decode the KeyValue fields of `encoded` that have `field_number`, and skip all other fields."""
    return dict(_plain_decoder.decode_pairs(encoded, field_number))


def create_attribute_selector(names: Container[str]) -> PairDecoder[tuple[str, str]]:
    """Return a decoder of only the attributes in `names`."""
    return PairDecoder(lambda pair: decode_pair(pair) if KeyValue.FromString(pair).key in names else None)


def has_only_attributes(encoded: bytes, field_number: int) -> bool:
    """Return whether `encoded` consists of canonically encoded fields with `field_number`."""
    try:
        message = _LIST_CLASSES[field_number].FromString(encoded)
    except DecodeError:
        return False
    message.DiscardUnknownFields()
    return bool(message.ByteSize() == len(encoded))


def remove_attributes(encoded: bytes, names: Container[str]) -> bytes:
    """Return the KeyValue fields of `encoded` whose keys are not in `names`, with their bytes unchanged."""
    return b"".join(
        encoded[field_start:field_end]
        for _, field_start, payload_start, field_end in iter_fields(encoded)
        if KeyValue.FromString(encoded[payload_start:field_end]).key not in names
    )


@lru_cache(maxsize=4096)
def _encode_pair(field_number: int, key: str, value: str) -> bytes:
    any_value = encode_delimited(1, value.encode())
    key_value = encode_delimited(1, key.encode()) + encode_delimited(2, any_value)
    return encode_delimited(field_number, key_value)


def encode_attributes(pairs: Iterable[tuple[str, str]], field_number: int) -> bytes:
    """Encode `pairs` as KeyValue fields with `field_number`. Pairs with an empty value are omitted."""
    return b"".join([_encode_pair(field_number, key, value) for key, value in pairs if value])
