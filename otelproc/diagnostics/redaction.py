"""Remove the secrets from a config file, so that it can be shared outside the site."""

import json
import re
from pathlib import Path

from otelproc.settings.yaml_document import YamlDocument

_REDACTED = "[redacted]"
_SECRET_KEY = re.compile(
    r"(token|password|secret|credential|inline|headers|params|command|proxy_(url|connect_header)"
    r"|certificate_key|key_pem)(?!.*_file$)",
    re.IGNORECASE,
)
_EMBEDDED_SECRET = re.compile(r"(?<=://)[^?]*\?.*@.*|(?<=://).*(?=@)|(?<=\?).+|(?<=:-)[^}]+")
"""The user information or the query of a URL, or the default value in `${env:NAME:-default}`."""


def _redact_value(value: object, is_secret: bool, depth: int = 0) -> object:
    if isinstance(value, dict):
        redacted_items = {}
        for key, item in value.items():
            # The first two levels are section and component names. `bearertokenauth` is not itself a secret.
            is_secret_key = depth > 1 and _SECRET_KEY.search(str(key)) is not None
            redacted_items[str(key)] = _redact_value(item, is_secret or is_secret_key, depth + 1)
        return redacted_items
    if isinstance(value, list):
        return [_redact_value(item, is_secret, depth + 1) for item in value]
    if is_secret:
        return _REDACTED
    return _EMBEDDED_SECRET.sub(_REDACTED, value) if isinstance(value, str) else value


def read_redacted_config(path: Path) -> str:
    """Return the config as JSON, without comments. References such as `${env:NAME}` are not expanded."""
    document = YamlDocument.from_file(path, expand_references=False)
    return json.dumps(_redact_value(document.data, is_secret=False), indent=2)
