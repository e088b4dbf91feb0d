"""The filter form of the jobs and usage pages."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from otelproc.reports.model import Column, QueryError
from otelproc.reports.render import format_value
from otelproc.settings.timestamps import parse_timestamp

_TIME_KEYS = ("since", "until")


class Filter(NamedTuple):
    key: str
    """The name of the report's query parameter."""
    title: str
    placeholder: str = ""


RUN_FILTERS = (
    Filter("username", "User"),
    Filter("account", "Account"),
    Filter("partition", "Partition"),
    Filter("qos", "QOS"),
    Filter("nodes", "Nodes", "gpu[01-04]"),
    Filter("cluster", "Cluster"),
)


def parse_time(query: Mapping[str, str], key: str) -> float | None:
    try:
        return parse_timestamp(query[key]) if key in query else None
    except ValueError as error:
        raise QueryError(f"{key}: {error}") from None


def parse_filters(query: Mapping[str, str], get_since: Callable[[float | None], float]) -> dict[str, Any]:
    """Return the report's parameters. `get_since` returns the default start for the range's end."""
    parameters: dict[str, Any] = {key: query.get(key) for key, *_ in RUN_FILTERS}
    parameters |= {key: parse_time(query, key) for key in _TIME_KEYS}
    if parameters["since"] is None:
        parameters["since"] = get_since(parameters["until"])
    return parameters


def iter_filter_facts(parameters: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the title and the value of each filter in use, for a file, which has no form."""
    columns = [Column(key, key.title(), "time") for key in _TIME_KEYS]
    columns += [Column(key, title) for key, title, _ in (*RUN_FILTERS, Filter("state", "State"))]
    for column in [*columns, Column("idle_for", "Idle for", "seconds")]:
        if value := parameters.get(column.key):
            yield column.title, format_value(value, column)
