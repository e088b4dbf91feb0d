"""The credentials in URLs. The report commands import this module, so it must not import any slow module."""

import base64
import re


def format_basic_authorization(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()


def redact_url(url: str) -> str:
    """Return `url` without the components that can contain a secret: user, password, query and fragment."""
    scheme, separator, remainder = url.partition("://") if "://" in url else ("", "", url)
    before_query, _, query = remainder.partition("?")
    # An "@" after the "?" either belongs to the query or ends a password that contains "?". It ends a
    # password only if the authority has a colon that is not part of a port or an IPv6 address.
    if "@" in query and re.match(r"[^/@]*:(?!\d*(/|$))", before_query) and not before_query.startswith("["):
        return f"{scheme}{separator}[redacted]"
    return scheme + separator + before_query.rpartition("@")[2].partition("#")[0]
