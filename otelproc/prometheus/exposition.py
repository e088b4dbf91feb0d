"""Parses the Prometheus text format and OpenMetrics 1.0, with the quoted UTF-8 names of Prometheus 3.

The scrapes of a target usually differ only in their values. Parsing therefore has two stages:
`tokenize_scrape` runs for every scrape, and `parse_series` is needed only when the series or metadata change.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from otelproc.pdata.protobuf import MalformedError

_METRIC_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*+"
_LABEL_NAME = r"[a-zA-Z_][a-zA-Z0-9_]*+"
_QUOTED_STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
_LABEL_BLOCK = rf'\{{(?:[^"}}\n]++|{_QUOTED_STRING})*+\}}'
_FINITE_NUMBER = r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?"
_NUMBER = rf"{_FINITE_NUMBER}|[+-]?(?i:inf(?:inity)?|nan)"

# The groups of both line patterns are the fields of TokenizedScrape.
# In the text format, a series with labels extends to the last brace of the line. Only `parse_series`
# validates it, because a character class is several times as slow as `.`.
_TEXT_LINE = re.compile(
    rf"^[ \t]*+(?:([a-zA-Z_:{{].*\}}|{_METRIC_NAME}(?=[ \t]))"
    rf"[ \t]*+({_NUMBER})(?:[ \t]++(-?[0-9]{{1,18}}))?[ \t\r]*+$|(.*))",
    re.MULTILINE,
)
# An exemplar, which follows " # ", is ignored.
_OPENMETRICS_LINE = re.compile(
    rf"^(?:({_METRIC_NAME}(?:{_LABEL_BLOCK})?|{_LABEL_BLOCK})"
    rf" ({_NUMBER})(?: ({_FINITE_NUMBER}))?(?: # .*)?$|(.*))",
    re.MULTILINE,
)
_SERIES = re.compile(rf"({_METRIC_NAME})?[ \t]*(?:\{{(.*)\}})?")
_QUOTED_NAME = rf'(?!""){_QUOTED_STRING}'
# A quoted name without a value is the metric name.
_TEXT_LABEL = re.compile(
    rf"[ \t]*(?:({_LABEL_NAME}|{_QUOTED_NAME})[ \t]*=[ \t]*({_QUOTED_STRING})|({_QUOTED_NAME}))"
    r"[ \t]*(?:,[ \t]*|$)"
)
_OPENMETRICS_LABEL = re.compile(
    rf"(?:({_LABEL_NAME}|{_QUOTED_NAME})=({_QUOTED_STRING})|({_QUOTED_NAME}))(?:,(?!$)|$)"
)
_TEXT_METADATA = re.compile(
    rf"#[ \t]*(HELP|TYPE)[ \t]+({_METRIC_NAME}|{_QUOTED_NAME})(?:[ \t]+(.*?))?[ \t\r]*"
)
_OPENMETRICS_METADATA = re.compile(rf"# (HELP|TYPE|UNIT) ({_METRIC_NAME}|{_QUOTED_NAME}) (.*)")
_CHUNK_CHARACTERS = 1 << 18
_MAX_LINES = 100_000
_INVALID_LINE_MESSAGE = "expected a comment, or a metric name, optional labels and a value"
_METRIC_NAME_COUNT_MESSAGE = "expected exactly one metric name, before the braces or quoted inside them"
_ESCAPE_SEQUENCES = {"n": "\n", "\\": "\\", '"': '"'}

_TEXT_SUFFIXES_BY_TYPE = {
    **dict.fromkeys(("counter", "gauge", "untyped"), ("",)),
    "histogram": ("_bucket", "_count", "_sum"),
    "summary": ("", "_count", "_sum"),
}
_OPENMETRICS_SUFFIXES_BY_TYPE = {
    **dict.fromkeys(("gauge", "unknown", "stateset"), ("",)),
    "counter": ("_total", "_created"),
    "info": ("_info",),
    "histogram": ("_bucket", "_count", "_sum", "_created"),
    "gaugehistogram": ("_bucket", "_gcount", "_gsum"),
    "summary": ("", "_count", "_sum", "_created"),
}


class TokenizedScrape(NamedTuple):
    """A scrape in columns, with one row per line. A line that is no sample fills only `non_sample_lines`."""

    series_texts: Sequence[str]
    """The metric name and the label block of each sample."""
    values: Sequence[str]
    timestamps: Sequence[str]
    non_sample_lines: Sequence[str]


@dataclass(eq=False)
class MetricFamily:
    name: str
    type: str = "unknown"
    help: str = ""
    unit: str = ""
    declared_keywords: set[str] = field(default_factory=set)
    has_samples: bool = False


class ParsedSeries(NamedTuple):
    line_index: int
    """The zero-based row in the TokenizedScrape."""
    family: MetricFamily
    name: str
    labels: dict[str, str]


class ParsedScrape(NamedTuple):
    series: list[ParsedSeries]
    errors: list[str]
    """One message per skipped line of the text format. In OpenMetrics, any error fails the whole scrape."""


def tokenize_scrape(text: str, is_openmetrics: bool) -> TokenizedScrape:
    if is_openmetrics:
        if not ("\n" + text[-7:]).endswith(("\n# EOF\n", "\n# EOF")):
            raise MalformedError("the OpenMetrics text does not end with '# EOF'")
        text = text[: text.rindex("# EOF")]
    line_pattern = _OPENMETRICS_LINE if is_openmetrics else _TEXT_LINE
    text_end = len(text) - 1 if text.endswith("\n") else len(text)
    rows: list[tuple[str, ...]] = []
    chunk_start = 0
    # A regular expression search holds the GIL, so the text is searched in chunks.
    while text and chunk_start <= text_end:
        chunk_end = text.find("\n", chunk_start + _CHUNK_CHARACTERS, text_end)
        if chunk_end < 0:
            chunk_end = text_end
        rows += line_pattern.findall(text, chunk_start, chunk_end)
        if len(rows) > _MAX_LINES:
            raise MalformedError(f"the scrape has more than {_MAX_LINES:,} lines")
        chunk_start = chunk_end + 1
    return TokenizedScrape(*zip(*rows, strict=True)) if rows else TokenizedScrape((), (), (), ())


def _decode_escapes(text: str) -> str:
    if "\\" not in text:
        return text
    return re.sub(r"\\(.)", lambda match: _ESCAPE_SEQUENCES.get(match[1], match[0]), text)


def _decode_name(text: str) -> str:
    return _decode_escapes(text[1:-1]) if text[0] == '"' else text


def _parse_label_block(text: str, is_openmetrics: bool) -> tuple[str, dict[str, str]]:
    """Return the quoted metric name, or "" if there is none, and the labels."""
    label_pattern = _OPENMETRICS_LABEL if is_openmetrics else _TEXT_LABEL
    if not is_openmetrics:
        text = text.strip(" \t")
    metric_name = ""
    labels = {}
    offset = 0
    while offset < len(text):
        match = label_pattern.match(text, offset)
        if not match:
            raise MalformedError('expected a label of the form name="value"')
        offset = match.end()
        if match[3]:
            if metric_name:
                raise MalformedError(_METRIC_NAME_COUNT_MESSAGE)
            metric_name = _decode_name(match[3])
            continue
        name = _decode_name(match[1])
        if name in labels or name == "__name__":
            raise MalformedError(f"duplicate label {name[:60]!r}")
        labels[name] = _decode_escapes(match[2][1:-1])
    return metric_name, labels


class _LineParser:
    def __init__(self, is_openmetrics: bool) -> None:
        self.series: list[ParsedSeries] = []
        self._is_openmetrics = is_openmetrics
        self._suffixes_by_type = _OPENMETRICS_SUFFIXES_BY_TYPE if is_openmetrics else _TEXT_SUFFIXES_BY_TYPE
        self._metadata_pattern = _OPENMETRICS_METADATA if is_openmetrics else _TEXT_METADATA
        self._family = MetricFamily("")
        self._label_blocks_by_text: dict[str, tuple[str, dict[str, str]]] = {}

    def parse_sample_line(self, line_index: int, series_text: str) -> None:
        match = _SERIES.fullmatch(series_text)
        if not match:
            raise MalformedError(_INVALID_LINE_MESSAGE)
        label_text = match[2] or ""
        if label_text not in self._label_blocks_by_text:
            self._label_blocks_by_text[label_text] = _parse_label_block(label_text, self._is_openmetrics)
        quoted_name, labels = self._label_blocks_by_text[label_text]
        if bool(match[1]) == bool(quoted_name):
            raise MalformedError(_METRIC_NAME_COUNT_MESSAGE)
        name = match[1] or quoted_name
        family = self._family
        if not any(name == family.name + suffix for suffix in self._suffixes_by_type.get(family.type, ("",))):
            self._family = MetricFamily(name)
        self._family.has_samples = True
        self.series.append(ParsedSeries(line_index, self._family, name, labels))

    def parse_non_sample_line(self, text: str) -> None:
        match = self._metadata_pattern.fullmatch(text)
        if not match:
            is_blank_or_comment = not text.strip() or text.startswith("#")
            if self._is_openmetrics or not is_blank_or_comment:
                raise MalformedError(_INVALID_LINE_MESSAGE)
            return
        keyword, name_text, value = match.groups("")
        name = _decode_name(name_text)
        if name != self._family.name:
            self._family = MetricFamily(name)
        family = self._family
        if self._is_openmetrics and (family.has_samples or keyword in family.declared_keywords):
            raise MalformedError(f"{keyword} must appear at most once, before the samples of its metric")
        family.declared_keywords.add(keyword)
        if keyword == "HELP":
            family.help = _decode_escapes(value)
        elif keyword == "UNIT":
            family.unit = value
        elif value in self._suffixes_by_type:
            family.type = value
        else:
            raise MalformedError(f"unknown metric type {value[:30]!r}")


def parse_series(scrape: TokenizedScrape, is_openmetrics: bool) -> ParsedScrape:
    """Raise MalformedError for an invalid line if `is_openmetrics` is true or no sample is valid."""
    parser = _LineParser(is_openmetrics)
    errors = []
    lines = zip(scrape.series_texts, scrape.non_sample_lines, strict=True)
    for line_index, (series_text, non_sample_line) in enumerate(lines):
        try:
            if series_text:
                parser.parse_sample_line(line_index, series_text)
            else:
                parser.parse_non_sample_line(non_sample_line)
        except MalformedError as error:
            errors.append(f"line {line_index + 1}: {error}")
    if errors and (is_openmetrics or not parser.series):
        raise MalformedError(errors[0])
    return ParsedScrape(parser.series, errors)
