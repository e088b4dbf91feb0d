"""Reads and writes OTLP/JSON. It differs from protobuf's JSON mapping in that trace and span IDs are hex.

The protobuf library parses JSON in Python, at over 100 µs per point. Here msgspec parses a request into
Structs that are generated from the protobuf descriptors, and each field is then encoded for all messages of
its type at once. Timestamps, values and IDs rarely repeat, so this module encodes them. The library encodes
the other fields, such as attributes, behind a cache.
"""

import base64
import json
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import batched, chain, islice
from operator import attrgetter
from types import GenericAlias
from typing import Any

import msgspec
import numpy as np
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from opentelemetry.proto.metrics.v1 import metrics_pb2
from xxhash import xxh3_128_digest

from otelproc.pdata.protobuf import (
    FIELD_HEADERS,
    FIXED64,
    MalformedError,
    TooLargeError,
    encode_delimited,
)

_MAX_CONTAINERS = 400_000
_MAX_BATCH_MESSAGES = 1024
"""This limits the memory for columns, and the duration of a call that holds the GIL."""
_COUNT_CHUNK_BYTES = 1 << 18
_MAX_CACHED_FIELD_BYTES = 4096
_MAX_CACHE_BYTES = 16 << 20
"""This holds the attributes of about 24,000 GPUs."""
_CACHE_ENTRY_OVERHEAD_BYTES = 160
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_ID_KEYS = frozenset(("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id"))
_RECURSIVE_MESSAGE_NAMES = ("KeyValue", "AnyValue")
"""These are left to the protobuf library, which limits the nesting depth."""

type _ColumnEncoder = Callable[[Sequence[Any]], list[bytes]]
"""Encodes one field of several messages. An absent field is None in the input and empty in the output."""


def _parse_integer(value: Any) -> int:
    """Accept the same values as json_format: an integral number, or a string that contains one."""
    if type(value) is str and " " not in value:
        try:
            return int(value)
        except ValueError:
            value = float(value)
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise ValueError(f"expected an integer, got {value!r:.60}")


def _parse_double(value: Any) -> float:
    if type(value) is str and value == "nan":
        raise ValueError('expected "NaN", got "nan"')
    return float(value)


_FORMATS_AND_PARSERS: dict[int, tuple[str, Callable[[Any], float]]] = {
    FieldDescriptor.TYPE_DOUBLE: ("d", _parse_double),
    FieldDescriptor.TYPE_FIXED64: ("Q", _parse_integer),
    FieldDescriptor.TYPE_SFIXED64: ("q", _parse_integer),
}
"""The `struct` format character and the parser of each field type that has the wire type FIXED64."""


def _encode_numbers(field: FieldDescriptor, values: Sequence[Any]) -> list[bytes]:
    format_character, parse_number = _FORMATS_AND_PARSERS[field.type]
    pack_field = struct.Struct(f"<B{format_character}").pack
    tag = field.number << 3 | FIXED64
    encoded = [b"" if value is None else pack_field(tag, parse_number(value)) for value in values]
    default = pack_field(tag, 0)
    if field.has_presence or default not in encoded:
        return encoded
    return [b"" if item == default else item for item in encoded]


def _encode_number_lists(field: FieldDescriptor, lists: Sequence[list[Any] | None]) -> list[bytes]:
    format_character, parse_number = _FORMATS_AND_PARSERS[field.type]
    pack_number = struct.Struct(f"<{format_character}").pack
    payloads = (b"".join(map(pack_number, map(parse_number, values or ()))) for values in lists)
    return [payload and encode_delimited(field.number, payload) for payload in payloads]


def _encode_ids(field: FieldDescriptor, hex_ids: Sequence[str | None]) -> list[bytes]:
    payloads = (bytes.fromhex(hex_id or "") for hex_id in hex_ids)
    return [payload and encode_delimited(field.number, payload) for payload in payloads]


class _FieldCache:
    """The protobuf library's encoding of fields, by the hash of their JSON. It is emptied when it is full.

    Threads share it without a lock, because a race only miscounts the size of one entry.
    """

    def __init__(self) -> None:
        self._size_bytes = 0
        self._entries_by_field: dict[FieldDescriptor, dict[bytes, bytes]] = {}

    def encode_fields(self, field: FieldDescriptor, texts: Sequence[Any]) -> list[bytes]:
        """`texts` has the JSON of `field` in each message as a buffer, or None if the field is absent."""
        get_entry = self._entries_by_field.setdefault(field, {}).get
        return [
            b"" if text is None else get_entry(xxh3_128_digest(text)) or self._load_entry(field, text)
            for text in texts
        ]

    def _load_entry(self, field: FieldDescriptor, text: Any) -> bytes:
        entries = self._entries_by_field[field]
        key = xxh3_128_digest(text)
        if (encoded := entries.get(key)) is not None:
            return encoded
        encoded = self._encode_field(field, text)
        if len(encoded) <= _MAX_CACHED_FIELD_BYTES:
            if self._size_bytes >= _MAX_CACHE_BYTES:
                self._clear_entries()
            entries[key] = encoded
            self._size_bytes += len(encoded) + _CACHE_ENTRY_OVERHEAD_BYTES
        return encoded

    def _clear_entries(self) -> None:
        self._size_bytes = 0
        for entries in list(self._entries_by_field.values()):
            entries.clear()

    def _encode_field(self, field: FieldDescriptor, text: Any) -> bytes:
        if field.is_repeated and field.message_type:
            # A new attribute list shares most of its items with other lists, so each item is cached too.
            items = msgspec.json.decode(text, type=list[msgspec.Raw] | None) or ()
            if len(items) > 1:
                return b"".join(self.encode_fields(field, [b"[%b]" % item for item in items]))
        assert field.containing_type
        message = message_factory.GetMessageClass(field.containing_type)()
        json_format.ParseDict({field.name: msgspec.json.decode(text)}, message, ignore_unknown_fields=True)
        return message.SerializeToString()


_field_cache = _FieldCache()


class _MessageCodec:
    """The Struct type of one protobuf message type, and the encoder of its instances."""

    def __init__(self, descriptor: Descriptor) -> None:
        struct_fields = []
        self._column_encoders: list[_ColumnEncoder] = []
        # With this order, the output does not depend on the order of the keys in the JSON.
        for field in sorted(descriptor.fields, key=attrgetter("number")):
            value_type, encode_column = _select_field_codec(field)
            for name in dict.fromkeys((field.json_name, field.name)):
                struct_fields.append((name, value_type, None))
                self._column_encoders.append(encode_column)
        self.struct_type: Any = msgspec.defstruct(descriptor.name, struct_fields, gc=False)

    def encode_messages(self, messages: Iterable[Any]) -> list[bytes]:
        batches = batched(messages, _MAX_BATCH_MESSAGES, strict=False)
        return list(chain.from_iterable(map(self._encode_batch, batches)))

    def _encode_batch(self, messages: Sequence[Any]) -> Iterable[bytes]:
        absent_column = (None,) * len(messages)
        columns = zip(*map(msgspec.structs.astuple, messages), strict=True)
        encoded_columns = [
            encode_column(column)
            for encode_column, column in zip(self._column_encoders, columns, strict=True)
            if column != absent_column
        ]
        return map(b"".join, zip(*encoded_columns, strict=True)) if encoded_columns else [b""] * len(messages)

    def encode_lists(self, field: FieldDescriptor, lists: Sequence[list[Any] | None]) -> list[bytes]:
        fragments = self._encode_fragments(field, chain.from_iterable(filter(None, lists)))
        return [b"".join(islice(fragments, 2 * len(messages))) if messages else b"" for messages in lists]

    def encode_optionals(self, field: FieldDescriptor, messages: Sequence[Any]) -> list[bytes]:
        fragments = self._encode_fragments(field, filter(None, messages))
        return [next(fragments) + next(fragments) if message else b"" for message in messages]

    def _encode_fragments(self, field: FieldDescriptor, messages: Iterable[Any]) -> Iterator[bytes]:
        """Yield the header and then the payload of each message."""
        payloads = self.encode_messages(messages)
        fragments = payloads * 2
        fragments[0::2] = map(FIELD_HEADERS[field.number].__getitem__, map(len, payloads))
        fragments[1::2] = payloads
        return iter(fragments)


_get_message_codec = cache(_MessageCodec)


def _select_field_codec(field: FieldDescriptor) -> tuple[Any, _ColumnEncoder]:
    """Return the type that msgspec decodes `field` to, and the encoder of that type."""
    if field.message_type and field.message_type.name not in _RECURSIVE_MESSAGE_NAMES:
        codec = _get_message_codec(field.message_type)
        if field.is_repeated:
            return GenericAlias(list, codec.struct_type) | None, partial(codec.encode_lists, field)
        return codec.struct_type | None, partial(codec.encode_optionals, field)
    if field.type in _FORMATS_AND_PARSERS:
        if field.is_repeated:
            return list[Any] | None, partial(_encode_number_lists, field)
        return Any, partial(_encode_numbers, field)
    if field.name in _ID_KEYS:
        return str | None, partial(_encode_ids, field)
    return msgspec.Raw, partial(_field_cache.encode_fields, field)


def _count_characters(body: bytes, characters: bytes) -> int:
    """NumPy is several times as fast as `bytes.count`, which would cost as much as parsing `body`."""
    codes = np.frombuffer(body, np.uint8)
    return sum(
        int(np.count_nonzero(codes[offset : offset + _COUNT_CHUNK_BYTES] == character))
        for offset in range(0, len(body), _COUNT_CHUNK_BYTES)
        for character in characters
    )


def _enforce_container_limit(body: bytes) -> None:
    """Count the values before parsing, because parsed JSON needs many times the memory of its text."""
    if len(body) <= 2 * _MAX_CONTAINERS:
        return
    if (
        _count_characters(body, b"{[") > _MAX_CONTAINERS
        or _count_characters(body, b",") > 2 * _MAX_CONTAINERS
    ):
        raise TooLargeError(
            f"the JSON body has more than {_MAX_CONTAINERS:,} objects and lists; send smaller batches"
        )


def convert_json_to_protobuf(body: bytes, request_class: Any = metrics_pb2.MetricsData) -> bytes:
    _enforce_container_limit(body)
    codec = _get_message_codec(request_class.DESCRIPTOR)
    try:
        request = msgspec.json.decode(body.removeprefix(_BYTE_ORDER_MARK), type=codec.struct_type)
        return codec.encode_messages([request])[0]
    except RecursionError:
        raise MalformedError("the JSON body is nested too deeply") from None
    except (ValueError, TypeError, OverflowError, struct.error, json_format.ParseError) as error:
        raise MalformedError(f"the body is not an OTLP request in JSON: {str(error)[-300:]}") from None


def _convert_ids_to_hex(value: Any) -> None:
    if isinstance(value, list):
        for item in value:
            _convert_ids_to_hex(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in _ID_KEYS:
                value[key] = base64.b64decode(item).hex()
            elif key != "attributes":
                _convert_ids_to_hex(item)


def convert_protobuf_to_json(message: Any) -> str:
    document = json_format.MessageToDict(message, use_integers_for_enums=True)
    _convert_ids_to_hex(document)
    return json.dumps(document, separators=(",", ":"))
