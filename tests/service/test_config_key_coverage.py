"""Every config key appears in a test file. The search is textual, so it cannot prove that a test sets the key."""

import re
from pathlib import Path

from pydantic.json_schema import models_json_schema

from otelproc.service.config import ServiceConfig
from otelproc.service.schema import load_config_models

THIS_FILE = Path(__file__).resolve()


def collect_config_keys():
    """Return the last component of each key, as it is written in YAML, including those of nested models."""
    models = {model for section in load_config_models().values() for model in section.values()}
    _, schema = models_json_schema([(model, "validation") for model in (ServiceConfig, *models)])
    return {key for definition in schema["$defs"].values() for key in definition.get("properties", {})}


def test_every_config_key_appears_in_a_test_file():
    test_paths = set(THIS_FILE.parents[1].rglob("test_*.py")) - {THIS_FILE}
    words = {word for path in test_paths for word in re.findall(r"\w+", path.read_text(encoding="utf-8"))}
    missing_keys = sorted(collect_config_keys() - words)
    assert not missing_keys, f"add a test that sets each of these config keys: {missing_keys}"


def test_the_collected_keys_include_nested_and_aliased_keys():
    assert collect_config_keys() >= {"queue_size", "global", "level", "htpasswd"}
