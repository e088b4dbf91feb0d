"""The protobuf wire format, for code paths where message objects are too slow."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Wire types.
VARINT = 0
FIXED64 = 1
DELIMITED = 2
FIXED32 = 5

MAX_POINTS = 200_000
"""The maximum number of points in one request. The Collector's default batch has 8,192."""
_MAX_CACHED_LENGTH = 4096


class MalformedError(ValueError):
    """The input is not a valid encoding of the expected message."""


class TooLargeError(ValueError):
    """The message is valid, but exceeds a limit."""


def encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


class _FieldHeaderCache(dict[int, bytes]):
    """Maps a payload length to the encoded tag and length that precede the payload, for one field number."""

    def __init__(self, field_number: int) -> None:
        self._tag = encode_varint(field_number << 3 | DELIMITED)

    def __missing__(self, length: int) -> bytes:
        header = self._tag + encode_varint(length)
        if length < _MAX_CACHED_LENGTH:
            self[length] = header
        return header


FIELD_HEADERS = tuple(map(_FieldHeaderCache, range(16)))
"""`FIELD_HEADERS[field_number][payload_length]` is the header of a length-delimited field."""


def encode_delimited(field_number: int, payload: bytes) -> bytes:
    return FIELD_HEADERS[field_number][len(payload)] + payload


def decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the varint that starts at `offset`, and the offset after it."""
    number = 0
    shift = 0
    while True:
        byte = data[offset]
        offset += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, offset
        shift += 7
        if shift > 63:
            raise MalformedError(f"the varint at byte {offset - 10} is longer than 64 bits")


def iter_fields(data: bytes, offset: int = 0, end: int | None = None) -> Iterator[tuple[int, int, int, int]]:
    """Yield (tag, field start, payload start, field end) for each field in `data[offset:end]`."""
    if end is None:
        end = len(data)
    field_start = offset
    try:
        while offset < end:
            field_start = offset
            # Single-byte varints are decoded inline to avoid a call per field.
            tag = data[offset]
            if tag < 0x80:
                offset += 1
            else:
                tag, offset = decode_varint(data, offset)
            wire_type = tag & 7
            if wire_type == DELIMITED:
                size = data[offset]
                if size < 0x80:
                    offset += 1
                else:
                    size, offset = decode_varint(data, offset)
            elif wire_type == FIXED64:
                size = 8
            elif wire_type == VARINT:
                size = decode_varint(data, offset)[1] - offset
            elif wire_type == FIXED32:
                size = 4
            else:
                raise MalformedError(f"unsupported wire type {wire_type} at byte {field_start}")
            if offset + size > end:
                raise IndexError
            yield tag, field_start, offset, offset + size
            offset += size
    except IndexError:
        raise MalformedError(f"the field at byte {field_start} extends past the end of its message") from None


def build_message_classes(package: str, messages: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Build proto3 message classes. `messages` maps each name to its "[repeated] TYPE NAME NUMBER" fields."""
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
    for message_name, declarations in messages.items():
        message = file.message_type.add(name=message_name)
        for declaration in declarations:
            *modifiers, type_name, field_name, field_number = declaration.split()
            label = field_proto.LABEL_REPEATED if modifiers else field_proto.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(field_number), label=label)
            if type_name in messages:
                field.type = field_proto.TYPE_MESSAGE
                field.type_name = f".{package}.{type_name}"
            else:
                field.type = getattr(field_proto, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}"))
        for name in messages
    }
