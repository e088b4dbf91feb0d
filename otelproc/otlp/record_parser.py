"""Validates log records and spans, and separates their attributes and timestamps from their other fields.

Protobuf separates the fields for a whole resource at once: each part is what remains after parsing with a
schema that has only those fields, and discarding the unknown ones.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from otelproc.otlp.decoder import enforce_item_limit
from otelproc.otlp.validation import RequestSummary, build_validating_parser, enforce_point_limit
from otelproc.pdata.batch import DataType
from otelproc.pdata.bodies import WORD_BYTES
from otelproc.pdata.protobuf import (
    FIXED64,
    MalformedError,
    build_message_classes,
    encode_delimited,
    encode_varint,
)
from otelproc.runtime.arrays import WordArray

_TIMESTAMP_FIELDS = {
    DataType.LOG: {"time_unix_nano": 1, "observed_time_unix_nano": 11},
    DataType.SPAN: {"start_time_unix_nano": 7},
}
"""The names and numbers of the timestamp fields. A record's time is the first one that it has."""
_OPAQUE_TYPES = {
    FieldDescriptor.TYPE_FIXED64: "fixed64",
    FieldDescriptor.TYPE_FIXED32: "fixed32",
    FieldDescriptor.TYPE_UINT32: "uint64",
    FieldDescriptor.TYPE_ENUM: "uint64",
    FieldDescriptor.TYPE_STRING: "bytes",
    FieldDescriptor.TYPE_BYTES: "bytes",
    FieldDescriptor.TYPE_MESSAGE: "repeated bytes",
}
"""For each field type of a record, a type with the same encoding whose content is not parsed."""


def _declare_parent(child_declaration: str) -> list[str]:
    """Declare the fields of a resource or a scope, whose field 2 is `child_declaration`."""
    return ["repeated bytes header 1", f"repeated {child_declaration} 2", "bytes schema_url 3"]


class RecordParser:
    def __init__(self, request_class: Any, data_type: DataType) -> None:
        """`request_class` is LogsData or TracesData."""
        self.data_type = data_type
        timestamp_fields = _TIMESTAMP_FIELDS[data_type]
        self._timestamp_names = list(timestamp_fields)
        self._zero_timestamps = b"".join(
            encode_varint(number << 3 | FIXED64) + bytes(WORD_BYTES) for number in timestamp_fields.values()
        )
        self._parse_request = build_validating_parser(request_class, timestamp_fields)
        resources_field = request_class.DESCRIPTOR.fields_by_number[1]
        scopes_field = resources_field.message_type.fields_by_number[2]
        records_field = scopes_field.message_type.fields_by_number[2]
        self._get_merged_record = attrgetter(
            f"{resources_field.name}.{scopes_field.name}.{records_field.name}"
        )
        self._message_classes = build_message_classes(
            "records",
            {
                "EncodedRequest": ["repeated bytes resources 1"],
                "Request": ["repeated Resource resources 1"],
                "Resource": _declare_parent("Scope scopes"),
                "Scope": _declare_parent("bytes records"),
                "BodyResource": _declare_parent("BodyScope scopes"),
                "BodyScope": _declare_parent("Body records"),
                "Body": [
                    f"{_OPAQUE_TYPES[field.type]} {field.name} {field.number}"
                    for field in records_field.message_type.fields
                    if field.number != data_type.attributes_field
                ],
                # Protobuf merges the items of a list that is declared singular.
                "AttributesResource": ["AttributesScope scopes 2"],
                "AttributesScope": ["repeated Attributes records 2"],
                "Attributes": [f"repeated bytes attributes {data_type.attributes_field}"],
                "MergedRequest": ["MergedResource resources 1"],
                "MergedResource": ["MergedScope scopes 2"],
                "MergedScope": ["MergedRecord records 2"],
                "MergedRecord": [
                    f"repeated fixed64 {name} {number}" for name, number in timestamp_fields.items()
                ],
            },
        )

    def count_scope_records(self, request: bytes) -> list[list[int]]:
        """Return, for each resource, the number of records in each of its scopes."""
        resources = enforce_item_limit(self._message_classes["Request"].FromString(request).resources)
        return [[len(scope.records) for scope in resource.scopes] for resource in resources]

    def validate_request(self, request: bytes) -> RequestSummary:
        """Raise MalformedError or TooLargeError if `request` is invalid."""
        self._parse_request(request)
        record_count = sum(map(sum, self.count_scope_records(request)))
        return RequestSummary(enforce_point_limit(record_count), timestamp_count=0)

    def get_newest_time_ns(self, request: bytes, limit_ns: int) -> int:
        """Return the newest timestamp that is at most `limit_ns`, or 0 if there is none."""
        try:
            record = self._message_classes["MergedRequest"].FromString(request).resources.scopes.records
        except DecodeError:
            raise MalformedError("a timestamp field has the wire type of a string") from None
        times_ns = np.concatenate(
            [np.array(getattr(record, name), np.uint64) for name in self._timestamp_names]
        )
        return int(times_ns.max(initial=0, where=times_ns <= limit_ns))

    def split_resources(self, request: bytes) -> Sequence[bytes]:
        resources: Sequence[bytes] = self._message_classes["EncodedRequest"].FromString(request).resources
        return resources

    def _extract_fields(self, class_name: str, encoded_resource: bytes) -> bytes:
        message = self._message_classes[class_name].FromString(encoded_resource)
        message.DiscardUnknownFields()
        extracted_fields: bytes = message.SerializeToString()
        return extracted_fields

    def extract_bodies(self, encoded_resource: bytes) -> Any:
        """Return a Resource message whose encoded records have all fields except their attributes."""
        return self._message_classes["Resource"].FromString(
            self._extract_fields("BodyResource", encoded_resource)
        )

    def extract_attributes(self, encoded_resource: bytes) -> bytes:
        """Return a resource with a single scope, whose records have only their attributes."""
        return self._extract_fields("AttributesResource", encoded_resource)

    def split_attributes(self, extracted_attributes: bytes) -> list[bytes]:
        """Return the attribute list of each record in a result of `extract_attributes`."""
        (scope,) = self._message_classes["Resource"].FromString(extracted_attributes).scopes
        attributes: list[bytes] = scope.records[:]
        return attributes

    def parse_timestamps(
        self,
        resource_header: bytes,
        scope_headers: Iterable[bytes],
        attributes: Iterable[bytes],
        bodies: list[bytes],
    ) -> WordArray:
        """Return the time of each of `bodies`, or raise MalformedError if any argument is invalid.

        `bodies` is from `extract_bodies`. The other arguments need to have each distinct value only once.
        """
        # Serialization has omitted zeros from `bodies`, so in a merged column they delimit the records.
        fields = self._zero_timestamps.join([b"".join(attributes), *bodies, b""])
        scopes = [encode_delimited(2, scope) for scope in (*scope_headers, encode_delimited(2, fields))]
        request = encode_delimited(1, b"".join([resource_header, *scopes]))
        record = self._get_merged_record(self._parse_request(request))
        timestamps_ns = np.zeros(len(bodies), np.uint64)
        for name in self._timestamp_names:
            merged_values = getattr(record, name)
            value_count = len(merged_values) - len(bodies) - 1
            if value_count:
                column = np.asarray(merged_values, np.uint64)
                np.copyto(timestamps_ns, column[1:][column[:-1] == 0], where=timestamps_ns == 0)
        return timestamps_ns
