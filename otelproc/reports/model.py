"""The report model, which is independent of the data source and of the output format."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import msgspec

MUNGE_PAYLOAD = "otelproc report"

ColumnUnit = Literal[
    "text",
    "number",
    "ratio",
    "bytes",
    "watts",
    "celsius",
    "seconds",
    "time",
    "hours",
    "kwh",
    "money",
    "hertz",
]


class Column(msgspec.Struct):
    key: str
    """Field name in JSON and CSV. These formats contain the raw value, without scaling or rounding."""
    title: str
    unit: ColumnUnit = "text"
    minor: bool = False
    """If true, a table omits the column when the terminal is too narrow."""
    optional: bool = False
    """If true, a table omits the column when no row has a value."""
    hidden: bool = False
    """If true, the column appears only in JSON and CSV."""


class Report(msgspec.Struct):
    columns: list[Column]
    rows: list[dict[str, Any]]
    notes: list[str] = []
    title: str = ""
    facts: list[tuple[Column, Any]] = []
    """Summary values, which a table shows above the rows."""
    appendix: dict[str, Report] = {}
    """Additional reports that follow this one, keyed by their field name in JSON."""

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def load_rows(self) -> Report:
        """Return a plain `Report` with all rows decoded into `rows`."""
        return Report(self.columns, list(self.iter_rows()), self.notes, self.title, self.facts, self.appendix)


class QueryError(Exception):
    """A report query is invalid or has failed. The message is shown to the user."""


class Caller(NamedTuple):
    restricted_to_user: str | None
    """The only user whose jobs the caller may view, or None if the caller may view all jobs."""
    coordinated_accounts: tuple[str, ...] = ()
    """The accounts whose jobs a restricted caller may also view."""
    coordinated_jobs: frozenset[tuple[str, str]] = frozenset()
    """The id and the user name of jobs in `coordinated_accounts`, for findings, which have no account."""
    linked_job: str | None = None
    """If set, the caller has only a signed link, which grants access to the job with this id."""
    link_token: str = ""
    """The token of that link."""

    def can_view_job(self, job_id: str, username: str, account: str | None = None) -> bool:
        return (
            self.restricted_to_user in (None, username)
            or account in self.coordinated_accounts
            or (job_id, username) in self.coordinated_jobs
        )


type ReportHandler = Callable[[Mapping[str, str], Caller], Awaitable[Report]]


@runtime_checkable
class ReportProvider(Protocol):
    """A component or an extension that serves reports."""

    def get_report_handlers(self) -> Mapping[str, ReportHandler]:
        """Return handlers by NAME in /api/v1/NAME. If providers share a name, the first one serves it."""


type CommandHandler = Callable[[Mapping[str, str], bytes], Awaitable[Report]]
"""Takes the URL's query parameters and the request body. A QueryError becomes HTTP status 400."""


@runtime_checkable
class CommandProvider(Protocol):
    """A component or an extension that serves commands, which only administrators may run."""

    def get_command_handlers(self) -> Mapping[str, CommandHandler]:
        """Return handlers by NAME in POST /api/v1/NAME. Of several with one name, the first serves it."""
