"""What a page needs besides reports: its query, and the addresses of the other pages."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from otelproc.reports.model import Report


class PageNotFoundError(Exception):
    """The page's job or node does not exist, or the caller may not see it. The message is shown."""


@dataclass(frozen=True)
class Links:
    """Builds relative URLs, so that the pages work under any path prefix of a proxy.

    The default instance is that of a self-contained file, in which every URL is None.
    """

    root: str | None = None
    """The relative URL of the overview page, or None if this page must not link to other pages."""
    query: Mapping[str, str] | None = None
    """The current page's query parameters, or None in a file."""

    def build_url(self, *segments: str, **parameters: object) -> str | None:
        """Return the URL of another page, as in `build_url("jobs", "12", cluster="a")`."""
        if self.root is None:
            return None
        return self.root + "/".join(quote(segment, safe="") for segment in segments) + _encode(parameters)

    def build_own_url(self, **parameters: object) -> str | None:
        """Return the URL of the current page with `parameters` changed. None removes a parameter."""
        return None if self.query is None else _encode({**self.query, **parameters}) or "?"


def _encode(parameters: Mapping[str, object]) -> str:
    query_string = urlencode({key: value for key, value in parameters.items() if value not in (None, "")})
    return f"?{query_string}" if query_string else ""


@dataclass(frozen=True)
class PageContext:
    build_report: Callable[[str, Mapping[str, str]], Awaitable[Report]]
    links: Links
    query: Mapping[str, str] = field(default_factory=dict)
    """The parameters that have a value. A form submits its empty fields too."""
    path_parameters: Mapping[str, str] = field(default_factory=dict)

    async def fetch_report(self, name: str, **parameters: object) -> Report:
        """Build a report with the caller's access rights. Raise QueryError if `parameters` are invalid."""
        values = {key: str(value) for key, value in parameters.items() if value not in (None, "")}
        return await self.build_report(name, values)
