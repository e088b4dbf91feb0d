"""The names and positions that stored data and API clients depend on. A rename in the code must not change them."""

import json

import msgspec.inspect

from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import UsageRates
from otelproc.diagnostics import reboots
from otelproc.exporters.prometheus.remote_write_exporter import RemoteWriteExporter
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.reports.model import Column, Report
from otelproc.slurm.clients.sacct import SacctAllocation
from otelproc.storage.checkpoint_store import CheckpointStore
from otelproc.storage.map_names import MapName
from support.environment import DATA_DIRECTORY


def describe_type(type_info):
    """Describe the encoding of `type_info`. Omit class names, and field names that are not stored."""
    match type_info:
        case msgspec.inspect.StructType(array_like=False) | msgspec.inspect.DataclassType():
            return {field.encode_name: describe_type(field.type) for field in type_info.fields}
        case msgspec.inspect.StructType() | msgspec.inspect.NamedTupleType():
            return "(" + ", ".join(str(describe_type(field.type)) for field in type_info.fields) + ")"
        case msgspec.inspect.TupleType():
            return "(" + ", ".join(str(describe_type(item)) for item in type_info.item_types) + ")"
        case msgspec.inspect.UnionType():
            return " | ".join(str(describe_type(member)) for member in type_info.types)
        case msgspec.inspect.DictType():
            return f"{{{describe_type(type_info.key_type)}: {describe_type(type_info.value_type)}}}"
        case msgspec.inspect.CollectionType():
            return f"[{describe_type(type_info.item_type)}]"
        case msgspec.inspect.EnumType():
            return "/".join(str(member.value) for member in type_info.cls)
    return type(type_info).__name__.removesuffix("Type").lower()


def test_stored_and_public_names_match_the_schema_file(make_harness, monkeypatch):
    map_types = {}
    open_table = CheckpointStore.open_persistent_table
    open_map = CheckpointStore.open_persistent_map

    def record_and_open_map(store, name, key_type, value_type, *arguments):
        map_types[name.strip()] = describe_type(msgspec.inspect.type_info(dict[key_type, value_type]))
        return open_map(store, name, key_type, value_type, *arguments)

    def record_and_open_table(store, name, dtype):
        map_types[name.strip()] = {column: str(dtype[column]) for column in dtype.names}
        return open_table(store, name, dtype)

    monkeypatch.setattr(CheckpointStore, "open_persistent_table", record_and_open_table)
    monkeypatch.setattr(CheckpointStore, "open_persistent_map", record_and_open_map)
    harness = make_harness().add_processor(UsageProcessor, "usage").add_processor(HealthProcessor, "health")
    harness.create_component(RemoteWriteExporter, "write", endpoint="http://127.0.0.1:1")
    tables = harness.resources.checkpoint_store.database.execute(
        "SELECT sql FROM sqlite_schema WHERE sql NOT NULL"
    )
    schema = {
        "map names": sorted(MapName),
        "maps": map_types,
        "tables": sorted(" ".join(sql.split()) for (sql,) in tables),
        "reboots.json": describe_type(msgspec.inspect.type_info(reboots._RebootsFile)),
        "report": Report.__struct_encode_fields__,
        "report column": Column.__struct_encode_fields__,
        "report query": ReportQuery.__struct_encode_fields__,
        "rate labels": UsageRates._fields,
        "finished job record": SacctAllocation._fields,
    }
    expected_schema = json.loads((DATA_DIRECTORY / "stored-schema.json").read_text())
    assert json.loads(json.dumps(schema)) == expected_schema
