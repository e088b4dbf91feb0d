"""The references of the HTTP API and the log records, from the fields of real output."""

import math
from collections.abc import Iterable

import msgspec
from field_descriptions import QUERY_PARAMETERS, describe_field
from markdown_table import format_table
from sample_output import REPORT_QUERIES, build_sample_output

from otelproc.accounting.query import ReportQuery


def _format_fields(heading: str, source: str, names: Iterable[str]) -> str:
    rows = [(f"`{name}`", *describe_field(source, name)) for name in names]
    return format_table((heading, "Type and unit", "Meaning"), rows) + "\n" if rows else ""


def format_query_parameters() -> str:
    rows = []
    for field in msgspec.structs.fields(ReportQuery):
        if field.name not in ("only", "only_accounts"):  # The server sets them from the caller's identity.
            type_name, meaning = QUERY_PARAMETERS[field.name]
            has_default = field.default and field.default != math.inf
            rows.append((f"`{field.name}`", type_name, f"`{field.default}`" if has_default else "", meaning))
    return format_table(("Parameter", "Type and unit", "Default", "Meaning"), rows)


def format_reports() -> str:
    sections = []
    columns_by_report: dict[str, list[str]] = {}
    for title, report in build_sample_output().reports.items():
        name, _ = REPORT_QUERIES[title]
        column_keys = [column.key for column in report.columns]
        base_keys = columns_by_report.setdefault(name, column_keys)
        sections.append(f"### `/api/v1/{title}`\n\n")
        if base_keys is not column_keys:
            sections.append(f"It has the columns of `/api/v1/{name}`, and these:\n\n")
            column_keys = [key for key in column_keys if key not in base_keys]
        sections.append(_format_fields("Column", name, column_keys))
        fact_keys = [column.key for column, _ in report.facts]
        if not set(fact_keys).isdisjoint(column_keys):
            sections.append("Its facts include the totals of the columns over all rows, and these:\n\n")
        sections.append(_format_fields("Fact", name, [key for key in fact_keys if key not in column_keys]))
        for appendix_name, appendix in report.appendix.items():
            heading = f"Column of the appendix `{appendix_name}`"
            sections.append(_format_fields(heading, name, [column.key for column in appendix.columns]))
    return "".join(sections).rstrip() + "\n"


def format_log_record(event_name: str) -> str:
    record = next(record for record in build_sample_output().log_records if record.name == event_name)
    attribute_rows = [(f"`{name}`", describe_field(event_name, name).meaning) for name in record.labels]
    body_fields = record.value if isinstance(record.value, dict) else ()
    attribute_table = format_table(("Attribute", "Meaning"), attribute_rows)
    return (
        f"{attribute_table}\n{_format_fields('Field of the body', event_name, body_fields)}".rstrip() + "\n"
    )
