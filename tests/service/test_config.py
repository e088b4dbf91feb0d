"""Config files and token files are parsed as documented, and errors give their location."""

import re

import pytest
import trustme

from otelproc.service import config
from otelproc.settings.model import SetupError, parse_duration
from otelproc.slurm.clients.slurmrestd import parse_token_expiry_seconds, read_token
from support.environment import REPOSITORY_ROOT
from support.process import run_cli

VALID_CONFIG = """\
receivers:
  otlp:
    protocols:
      grpc:
processors:
  slurm:
    cache_duration: 5s
exporters:
  otlp_grpc/main:
    endpoint: backend:4317
service:
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [slurm]
      exporters: [otlp_grpc/main]
"""
SECRET = "hunter2hunter2"
INVALID_CONFIG_CASES = {
    "misspelled key": (
        "cache_duration",
        "cache_duraton",
        r"7: processors.slurm.cache_duraton: .*'cache_duration'",
    ),
    "nested key": ("grpc:", "grpc: {endpont: x}", r"4: receivers.otlp.protocols.grpc.endpont: .*'endpoint'"),
    "section": ("processors:\n", "procesors:\n", r"5: procesors: unknown key; did you mean 'processors'"),
    "duration": ("5s", "5 days", r"7: .*expected a duration"),
    "zero duration": ("cache_duration: 5s", "timeout: 0s", r"7: .*greater than 0"),
    "device order": ("cache_duration: 5s", "device_order: {n1: [0, 0]}", r"7: .*listed twice"),
    "device name": ("cache_duration: 5s", "device_order: {n1: [first]}", r"7: .*not an index"),
    "type": ("  slurm:", "  slurn:", r"6: .*unknown type; did you mean 'slurm'"),
    "undefined": ("[slurm]", "[slurm, filter]", r"15: .*'filter' is not defined"),
    "repeated processor": ("[slurm]", "[slurm, slurm]", r"15: .*listed twice"),
    "no exporter": ("[otlp_grpc/main]", "[]", r"16: .*at least one"),
    "signal": ("metrics:", "metric:", r"13: .*did you mean 'metrics'"),
    "required": (
        "    endpoint: backend:4317\n",
        "",
        r"9: exporters.otlp_grpc/main.endpoint: this key is required",
    ),
    "port": ("backend:4317", "backend", r"10: .*HOST:PORT"),
    "attribute": ("cache_duration: 5s", "attributes: [user]", r"7: .*must be one of job_id"),
    "needs endpoint": ("cache_duration: 5s", "metadata_source: slurmrestd", r"6: .*needs `endpoint`"),
    "duplicate": ("    cache_duration: 5s\n", "    node: a\n    node: b\n", r"8: .*duplicate key"),
    "tab": ("    cache", "\tcache", r"7: not valid YAML"),
    "unset variable": ("5s", "${env:OTELPROC_UNSET}", r"7: .*OTELPROC_UNSET is not set"),
    "missing file": ("5s", "${file:/no/such}", r"7: .*cannot read /no/such"),
    "certificate": ("grpc:", "grpc: {tls: {cert_file: /no/such, key_file: /no/such}}", r"4: .*cannot read"),
    "authenticator": (
        "grpc:",
        "grpc: {auth: {authenticator: basicauth}}",
        r"4: .*'basicauth' is not defined",
    ),
    "queue size": ("4317", "4317\n    sending_queue: {sizer: bytes, queue_size: 1000}", r"11: .*4096"),
    "secret of the wrong type": ("4317", f"4317\n    headers: {SECRET}", r"11: .*expected a mapping"),
    "secret in bad YAML": ("4317", f'4317\n    headers: {{a: "{SECRET}}}', r"\d+: not valid YAML"),
    "secret in a bad URL": ("cache_duration: 5s", f"endpoint: htp://me:{SECRET}@x", r"7: .*expected a URL"),
    "nesting": ("5s", "[" * 50_000, r"1: nested more than 32 levels deep"),
    "alias loop": ("5s", "&a [*a]", r"7: .*nested more than 32 levels deep"),
    "empty": (VALID_CONFIG, "", r"1: service: this key is required"),
    "not a mapping": (VALID_CONFIG, "hello", r"1: expected a mapping"),
}


@pytest.mark.parametrize(
    ("original", "replacement", "expected_pattern"),
    INVALID_CONFIG_CASES.values(),
    ids=list(INVALID_CONFIG_CASES),
)
def test_config_error_gives_file_and_line_but_no_secret(original, replacement, expected_pattern):
    with pytest.raises(SetupError) as error_info:
        config.parse_config(VALID_CONFIG.replace(original, replacement, 1), "my.yaml")
    assert re.match("my.yaml:" + expected_pattern, str(error_info.value))
    assert SECRET not in str(error_info.value)


@pytest.mark.parametrize("command", ["validate", "run"])
def test_invalid_config_exits_with_status_1_without_traceback(tmp_path, command):
    path = tmp_path / "invalid.yaml"
    path.write_text(VALID_CONFIG.replace("5s", "soon"))
    result = run_cli(command, "--config", path)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert f"{path}:7: processors.slurm.cache_duration: expected a duration" in result.stderr


def test_validate_exits_with_status_0_for_valid_config(tmp_path):
    path = tmp_path / "valid.yaml"
    path.write_text(VALID_CONFIG)
    assert run_cli("validate", "--config", path).returncode == 0


def test_references_expand_to_strings(tmp_path, monkeypatch):
    monkeypatch.setenv("NODE", "0123")
    (tmp_path / "user").write_text("no\n")
    options = f"node: ${{env:NODE}}\n    user: ${{file:{tmp_path}/user}}\n    node_from: a$$b${{UNSET:-c}}"
    root_config = config.parse_config(VALID_CONFIG.replace("cache_duration: 5s", options), "my.yaml")
    slurm_config = root_config.processors["slurm"].config
    assert slurm_config.node == "0123"
    assert slurm_config.user == "no"
    assert slurm_config.node_from == ("a$bc",)


@pytest.mark.parametrize(
    ("text", "expected_seconds"), [("60", 60), ("1m30s", 90), ("1.5h", 5400), ("250ms", 0.25)]
)
def test_parse_duration_accepts_go_syntax(text, expected_seconds):
    assert parse_duration(text) == expected_seconds


TEXT_ENCODERS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "trailing whitespace": lambda text: text.replace("\n", " \t \n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("encode_text", TEXT_ENCODERS.values(), ids=list(TEXT_ENCODERS))
@pytest.mark.parametrize(
    "example_path", sorted((REPOSITORY_ROOT / "config").glob("*.yaml")), ids=lambda path: path.name
)
def test_example_config_is_independent_of_text_encoding(tmp_path, example_path, encode_text):
    authority = trustme.CA()
    server_certificate = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server_certificate.cert_chain_pems[0].write_to_path(tmp_path / "server.pem")
    server_certificate.private_key_pem.write_to_path(tmp_path / "server.key")
    text = example_path.read_text()
    for token_file_name in re.findall(r"/etc/otelproc/(\w+\.token)", text):
        (tmp_path / token_file_name).write_bytes(encode_text("abcdef\n"))
    text = text.replace("/etc/otelproc", str(tmp_path))
    encoded_path = tmp_path / "encoded.yaml"
    encoded_path.write_bytes(encode_text(text))
    assert config.load_config(encoded_path) == config.parse_config(text, "original.yaml")


TOKEN = "eyJhbGciOiJIUzI1NiJ9.eyJleHAiOjE4MDAwMDAwMDB9.c2ln"


@pytest.mark.parametrize("encode_text", TEXT_ENCODERS.values(), ids=list(TEXT_ENCODERS))
@pytest.mark.parametrize("template", ["{}\n", "SLURM_JWT={}\n", "export SLURM_JWT='{}'\n"])
def test_token_is_independent_of_text_encoding(tmp_path, template, encode_text):
    path = tmp_path / "token"
    path.write_bytes(encode_text(template.format(TOKEN)))
    assert read_token(path) == TOKEN


def test_token_expiry_is_parsed_from_exp_claim():
    assert parse_token_expiry_seconds(TOKEN) == 1_800_000_000


@pytest.mark.parametrize(
    ("content", "expected_reason"), [(b"\n", "is empty"), (b"a\nb\n", "one token"), (b"\xe9", "not UTF-8")]
)
def test_invalid_token_file_error_gives_path_and_reason(tmp_path, content, expected_reason):
    path = tmp_path / "token"
    path.write_bytes(content)
    with pytest.raises(SetupError, match=f"{path}.*{expected_reason}"):
        read_token(path)


def test_utf_16_config_error_recommends_utf_8(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("receivers: {}\n", "utf-16")
    with pytest.raises(SetupError, match=r"config\.yaml:1: .*save the file as UTF-8"):
        config.load_config(path)
