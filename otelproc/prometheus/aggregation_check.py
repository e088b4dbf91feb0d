"""Rejects a PromQL query in which the parameter of an aggregation could select series.

The rules for strings, comments and keywords are those of Prometheus 3's lexer.
"""

import re

_OPAQUE_TOKEN_PATTERN = re.compile(
    r"""
      (?P<comment> \#[^\r\n]*+ )
    | (?P<string> "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' | `[^`]*+` )
    | (?P<unterminated> ["'`] )
    | [^\t\r\n\x20-\x7e]
    """,
    re.VERBOSE,
)
# Applies to the masked query. Every quantifier is possessive and a label list ends at the next parenthesis,
# so the search takes linear time.
_COMPUTED_PARAMETER_PATTERN = re.compile(
    r"""
    \b (?P<operator> topk | bottomk | quantile | count_values | limitk | limit_ratio ) \b \s*+
    (?= \( | by\b | without\b )
    (?!
        (?: (?:by|without) \s*+ \( [^()]*+ \) \s*+ )?
        \( \s*+ (?: " | [-+]? (?: \d++ \.?+ \d*+ | \. \d++ ) (?: e [-+]? \d++ )? ) \s*+ ,
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)


def _replace_token(match: re.Match[str]) -> str:
    """Replace a comment with spaces and a string with one padded quote, so that offsets do not change."""
    if match["comment"] or match["string"]:
        return ('"' if match["string"] else "").ljust(len(match[0]))
    cause = "unterminated string" if match["unterminated"] else f"unexpected character {match[0]!a}"
    raise ValueError(f"query, character {match.start() + 1}: {cause}")


def validate_aggregation_parameters(query: str) -> None:
    """Raise ValueError unless the parameter of every aggregation in `query` is a literal."""
    if match := _COMPUTED_PARAMETER_PATTERN.search(_OPAQUE_TOKEN_PATTERN.sub(_replace_token, query)):
        raise ValueError(
            f"query, character {match.start() + 1}: the first argument of {match['operator']} "
            "must be a decimal number or a quoted string"
        )
