"""The Jinja2 environment, the style sheet and the Content-Security-Policy of all pages."""

import base64
import hashlib
import re
import time
from importlib import resources

import jinja2
from markupsafe import Markup, escape

from otelproc.reports.model import Column, ColumnUnit
from otelproc.reports.render import escape_control_characters, format_value, list_visible_facts
from otelproc.web.pages import tables
from otelproc.web.pages.context import Links


def _read_style_sheet() -> str:
    """Concatenate the style sheets. That of the base template comes first, so the others can override it."""
    files = [file for file in resources.files().joinpath("templates").iterdir() if file.name.endswith(".css")]
    files.sort(key=lambda file: (file.name != "base.css", file.name))
    return "".join(file.read_text(encoding="utf-8") for file in files)


def _format_in_unit(value: object, unit: ColumnUnit = "text") -> str:
    return format_value(value, Column("", "", unit))


def _format_note(note: str) -> Markup:
    """Show a command in backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(escape_control_characters(note)))))


_STYLE_SHEET = _read_style_sheet()
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE_SHEET.encode()).digest()).decode()
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; "
    "form-action 'self'; base-uri 'none'"
)
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "format_value": _format_in_unit,
    "printable": escape_control_characters,
    "format_note": _format_note,
}
_ENVIRONMENT.globals |= {
    "style_sheet": Markup(_STYLE_SHEET),
    "content_security_policy": CONTENT_SECURITY_POLICY,
    "build_table": tables.build_table,
    "list_facts": list_visible_facts,
}


def render_template(template_name: str, links: Links, **values: object) -> str:
    template = _ENVIRONMENT.get_template(template_name)
    return template.render(links=links, rendered_at=time.strftime("%Y-%m-%d %H:%M %Z"), **values)
