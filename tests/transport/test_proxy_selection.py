"""The proxy variables select the same proxy as in Go's httpproxy package and in a real Collector."""

import fcntl
import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr
from yarl import URL

from otelproc.settings.model import SetupError
from otelproc.transport.forward_proxy import select_proxy
from support import otlp, servers
from support.environment import find_free_port, require_executable, skip_or_fail
from support.forward_proxy import FakeProxy

SIOCSIFFLAGS = 0x8914
IFF_UP = 1
NO_PROXY = (
    "Domain.test, .subdomains.test,*.wildcard.test,port.test:81,192.0.2.1,192.0.2.2:81,198.51.100.1/30,"
    "2001:db8::1,[2001:db8::2]:81,2001:db8:a::45/64,:80,,.,1.9,bad/entry,bücher.test"
)
DIRECT_AUTHORITIES = [
    *("domain.test:80", "a.domain.test:80", "a.subdomains.test:80", "a.wildcard.test:80", "port.test:81"),
    *("192.0.2.1:80", "192.0.2.2:81", "198.51.100.3:80", "[2001:db8::1]:80", "[2001:db8::2]:81"),
    *("[2001:db8:a::123]:80", "xn--bcher-kva.test:80", "localhost:80", "127.0.0.2:80", "[::1]:80"),
]
PROXIED_AUTHORITIES = [
    *("otherdomain.test:80", "subdomains.test:80", "wildcard.test:80", "port.test:82", "192.0.2.2:82"),
    *("192.0.2.11:80", "198.51.100.4:80", "[2001:db8::2]:82", "localhost.test:80", "198.51.1.9:80"),
]


def select_proxy_url(url, proxy_url=None, uses_variables=True):
    proxy = select_proxy(URL(url), proxy_url and SecretStr(proxy_url), uses_variables=uses_variables)
    return proxy and str(proxy.url)


@pytest.mark.parametrize(
    ("variables", "url", "expected"),
    [
        ({"HTTP_PROXY": "proxy.test:3128"}, "http://a.test", "http://proxy.test:3128"),
        ({"HTTP_PROXY": "http://proxy.test"}, "https://a.test", None),
        ({"HTTPS_PROXY": "http://proxy.test"}, "http://a.test", None),
        ({"https_proxy": "https://proxy.test/"}, "https://a.test", "https://proxy.test"),
        ({"HTTP_PROXY": "upper.test", "http_proxy": "lower.test"}, "http://a.test", "http://upper.test"),
        ({"HTTP_PROXY": "", "http_proxy": "lower.test"}, "http://a.test", "http://lower.test"),
        ({"ALL_PROXY": "proxy.test"}, "http://a.test", None),
        ({"HTTP_PROXY": "proxy.test", "no_proxy": "b.test,*"}, "http://a.test", None),
        ({"HTTPS_PROXY": "proxy.test", "no_proxy": "a.test:443"}, "https://a.test", None),
        ({"HTTP_PROXY": "proxy.test"}, "http://0.0.0.0:4318", None),
        ({"HTTP_PROXY": "socks5://proxy.test"}, "http://localhost", None),
    ],
)
def test_variables_select_the_proxy(monkeypatch, variables, url, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert select_proxy_url(url) == expected
    assert select_proxy_url(url, uses_variables=False) is None


def test_proxy_url_overrides_all_variables(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "variable.test")
    monkeypatch.setenv("NO_PROXY", "*")
    assert select_proxy_url("http://localhost", "http://key.test:3128") == "http://key.test:3128"


@pytest.mark.parametrize("value", ["socks5://u:SECRET@p", "http://u:1/SECRET@p", "u:SECRET#@p", "u:SECRET@"])
def test_invalid_variable_is_reported_without_its_value(monkeypatch, value):
    monkeypatch.setenv("https_proxy", value)
    with pytest.raises(SetupError, match=r"\$https_proxy is invalid: .* add a\.test to") as error_info:
        select_proxy_url("https://a.test")
    assert "SECRET" not in str(error_info.value)


@given(st.lists(st.text("ab.:*[]/1ü ", max_size=8)))
def test_other_no_proxy_entries_do_not_affect_a_match(entries):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HTTP_PROXY", "proxy.test")
        monkeypatch.setenv("NO_PROXY", ",".join([*entries, "direct.test"]))
        assert select_proxy_url("http://direct.test") is None
        has_wildcard = "*" in map(str.strip, entries)
        assert (select_proxy_url("http://other.test") is None) == has_wildcard


def enter_network_namespace():
    """Isolate this thread and its children, so that a direct connection cannot reach any other host."""
    try:
        os.unshare(os.CLONE_NEWNET)
    except PermissionError:
        skip_or_fail("root, to create a network namespace")
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def make_exporters(**options):
    exporters = {}
    for index, authority in enumerate(DIRECT_AUTHORITIES + PROXIED_AUTHORITIES):
        exporters[f"otlp_http/{index}"] = {"endpoint": f"http://{authority}", **options}
        exporters[f"otlp_grpc/{index}"] = {"endpoint": authority, "tls": {"insecure": True}, **options}
    return exporters


def test_decisions_equal_those_of_a_real_collector(make_service, make_directory, register_cleanup):
    require_executable("otelcol", "otelcol-contrib")
    body = otlp.encode_request([otlp.make_gauge(time.time())])

    def run_collector(variables):
        port = find_free_port()
        exporters = make_exporters(sending_queue={"enabled": False}, retry_on_failure={"enabled": False})
        config = {
            "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
            "exporters": exporters,
            "service": {"pipelines": {"metrics": {"receivers": ["otlp"], "exporters": list(exporters)}}},
        }
        collector = register_cleanup(servers.Collector(make_directory(), config, port, **variables)).start()
        # Without queues, the response follows the attempts of all exporters.
        headers = {"Content-Type": "application/x-protobuf"}
        requests.post(f"http://127.0.0.1:{port}/v1/metrics", body, headers=headers, timeout=120)
        collector.close()

    def run_otelproc(variables):
        exporters = make_exporters(retry_on_failure={"enabled": False}, timeout="5s")
        service = make_service(exporters, env=os.environ | variables).start()
        service.send(body)
        service.wait_until(lambda: service.fetch_metric("failed_sends_total") == len(exporters))

    def collect_decisions(run_program):
        enter_network_namespace()
        proxies = {name: register_cleanup(FakeProxy()) for name in ("HTTP_PROXY", "HTTPS_PROXY")}
        # Go 1.27 prefers the upper case, and gRPC's C library would read only this lower-case variable.
        run_program(
            {name: proxy.address for name, proxy in proxies.items()}
            | {"NO_PROXY": NO_PROXY, "no_proxy": "test"}
        )
        return {
            (name, request.method, request.authority.removesuffix(":80"))
            for name, proxy in proxies.items()
            for request in proxy.requests
        }

    expected = {
        (name, method, authority.removesuffix(":80"))
        for name, method in (("HTTP_PROXY", "POST"), ("HTTPS_PROXY", "CONNECT"))
        for authority in PROXIED_AUTHORITIES
    }
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(collect_decisions, run_collector).result() == expected
        assert executor.submit(collect_decisions, run_otelproc).result() == expected


def test_scrapes_and_slurmrestd_use_only_proxy_url(make_service, register_cleanup):
    def collect_requests():
        enter_network_namespace()
        proxy = register_cleanup(FakeProxy())
        scrape_config = {
            "job_name": "gpu",
            "scrape_interval": "1s",
            "static_configs": [{"targets": ["node.test:9400"]}],
        }
        service = make_service(
            {"debug": {}},
            {
                "slurm": {"endpoint": "http://direct.test:6820", "max_wait": "100ms"},
                "slurm/proxied": {
                    "endpoint": "http://proxied.test:6820",
                    "proxy_url": proxy.url,
                    "max_wait": "100ms",
                },
            },
            receivers={"prometheus": {"config": {"scrape_configs": [scrape_config]}}},
            env=os.environ | {"HTTP_PROXY": proxy.url, "SLURM_JWT": "token"},
        ).start()
        service.wait_until(lambda: "direct.test" in service.read_log() and proxy.requests)
        service.wait_until(lambda: service.fetch_metric("accepted_points_total"))
        return {request.authority for request in proxy.requests}

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(collect_requests).result() == {"proxied.test:6820"}
