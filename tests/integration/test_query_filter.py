"""Send alice's requests to a real prom-label-proxy and Prometheus 3, with and without the query filter."""

import http.client
import random
import socket
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import requests

from otelproc.web.query_filter import MAX_PARAMETER_BYTES
from support.label_proxy import QueryFilter, run_proxy_chain
from support.process import OTELPROC_EXECUTABLE
from support.servers import Prometheus3

ALICE_HEADERS = {"X-Grafana-User": "alice"}
FORM_HEADERS = {"Content-Type": "application/x-www-form-urlencoded"}
LEAKING_QUERY = "topk(scalar(hidden), visible)"
# Only bob's value differs between the two query times. Samples are 30 s older, so that subqueries find them.
FIRST_TIME_SECONDS = int(time.time()) - 120
BOB_VALUES = {FIRST_TIME_SECONDS: 0, FIRST_TIME_SECONDS + 60: 1}


def write_samples(prometheus):
    def make_metric(name, username, values, **labels):
        labels["username"] = username
        attributes = [{"key": key, "value": {"stringValue": value}} for key, value in labels.items()]
        points = [
            {"timeUnixNano": (time_seconds - 30) * 10**9, "asDouble": value, "attributes": attributes}
            for time_seconds, value in values.items()
        ]
        return {"name": name, "gauge": {"dataPoints": points}}

    metrics = [
        make_metric("hidden", "bob", BOB_VALUES, job_name="bob-name"),
        make_metric("visible", "alice", dict.fromkeys(BOB_VALUES, 10), job_name="topk"),
        make_metric("visible", "alice", dict.fromkeys(BOB_VALUES, 20), job_name="topk(a+b&c=%41é"),
    ]
    document = {"resourceMetrics": [{"scopeMetrics": [{"metrics": metrics}]}]}
    requests.post(f"{prometheus.url}/api/v1/otlp/v1/metrics", json=document, timeout=30).raise_for_status()


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    directory = tmp_path_factory.mktemp("query-filter")
    with (
        closing(Prometheus3(directory / "prometheus")) as prometheus,
        run_proxy_chain(directory, prometheus.port) as (query_filter, label_proxy),
    ):
        write_samples(prometheus.start())
        yield SimpleNamespace(filter=query_filter.url, proxy=label_proxy.url)


def send_request(url, method="POST", path="query", headers=None, **options):
    headers = ALICE_HEADERS | (headers or {})
    return requests.request(method, f"{url}/api/v1/{path}", headers=headers, timeout=30, **options)


def fetch_results(url, query, method="POST"):
    """Return the sorted labels and values at each of the two times, or None if `query` is rejected."""
    results = []
    for time_seconds in BOB_VALUES:
        options = {"params" if method == "GET" else "data": {"query": query, "time": time_seconds}}
        response = send_request(url, method, **options)
        if not response.ok:
            assert response.status_code in (400, 422), response.text
            return None
        all_series = response.json()["data"]["result"]
        results.append(
            sorted((sorted(series["metric"].items()), series["value"][1]) for series in all_series)
        )
    return results


def test_proxy_alone_leaks_through_an_aggregation_parameter(urls):
    """The filter can be removed when this test and the next fail with a new release of the proxy."""
    assert list(map(len, fetch_results(urls.proxy, LEAKING_QUERY))) == list(BOB_VALUES.values())
    assert fetch_results(urls.filter, LEAKING_QUERY) is None


def test_proxy_alone_leaks_through_a_multipart_body(urls):
    options = {
        "method": "GET",
        "path": "label/job_name/values",
        "files": {"match[]": (None, '{username="bob"}')},
    }
    assert "bob-name" in send_request(urls.proxy, **options).json()["data"]
    assert send_request(urls.filter, **options).status_code == 415


def generate_query(generator, depth):
    """Return a query, and whether all its aggregations have a literal as their parameter."""

    def join_tokens(*tokens):
        separators = [
            "",
            "",
            " ",
            "\t",
            "\r\n",
            "#\n",
            ' # "(1,\n',
            "#'`)\r",
            "# topk(x\n",
            "#\\\n",
            "#é\u2028\n",
        ]
        return "".join(token + generator.choice(separators) for token in tokens if token)

    def randomize_case(word):
        return "".join(generator.choice([character, character.upper()]) for character in word)

    if depth == 0:
        values = ['"#"', "'\"'", r'"\""', r"'\\'", "`\\`", "`\n#`", '"topk("', '"é"']
        return join_tokens("visible", "{", "quantile", "!=", generator.choice(values), "}"), True
    operand, is_safe = generate_query(generator, depth - 1)
    operator = generator.choice(["topk", "bottomk", "quantile", "quantile", "count_values"])
    if operator == "count_values":
        parameter = generator.choice(['"value"', "'value'", "`value`"])
    elif generator.random() < 0.6:
        # These are at least the number of series, so that the result does not depend on the order of ties.
        parameter = generator.choice(
            [".5", "0.9", "1", "5e-1"] if operator == "quantile" else ["9", "+9.", "1E1"]
        )
    else:
        prefix = generator.choice([(), ("1", "*"), ("0", "+"), ("1", "#,\n", "*"), ("+",)])
        parameter, is_safe = join_tokens(*prefix, "scalar", "(", "hidden", ")"), False
    labels = generator.choice(["", "topk", "a,by,", '"a)(1,"', "a # )(1,\n"])
    modifier = join_tokens(" ", randomize_case(generator.choice(["by", "without"])), "(", labels, ")")
    before, after = generator.choice([("", ""), (modifier, ""), ("", modifier)])
    query = join_tokens(randomize_case(operator), before, "(", parameter, ",", operand, ")", after)
    templates = [
        "{}",
        "-{}",
        "({})",
        "sum({})",
        "{}or " + operand,
        operand + "or {}",
        "last_over_time({}[5s:1s])",
    ]
    return generator.choice(templates).replace("{}", query, 1), is_safe


def test_another_users_value_never_influences_a_result(urls):
    generator = random.Random(1)
    leak_count = safe_count = 0
    for _ in range(100):
        query, is_safe = generate_query(generator, generator.randint(1, 3))
        proxy_results = fetch_results(urls.proxy, query)
        assert proxy_results is not None, query
        filter_results = fetch_results(urls.filter, query, generator.choice(["GET", "POST"]))
        assert filter_results is None or filter_results[0] == filter_results[1], query
        assert filter_results == (proxy_results if is_safe else None), query
        leak_count += proxy_results[0] != proxy_results[1]
        safe_count += is_safe
    assert min(leak_count, safe_count) >= 20


@pytest.mark.parametrize(
    ("query", "expected_values"),
    [
        ('visible{job_name="topk"}', ["10"]),
        ('visible{job_name="topk(a+b&c=%41é"}', ["20"]),
        ('sum by (quantile) (visible{quantile=""}) or topk', ["30"]),
        ("quantile_over_time(scalar(hidden or vector(1)), visible[5m])", ["10", "20"]),
        ('histogram_quantile(1 / 2, label_replace(vector(1), "le", "+Inf", "", ""))', ["NaN"]),
    ],
)
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_query_without_a_parameterized_aggregation_is_forwarded(urls, method, query, expected_values):
    for result in fetch_results(urls.filter, query, method):
        assert [value for _, value in result] == expected_values


@pytest.mark.parametrize(
    "template",
    ['sum by ("{}") (visible)', 'visible * on (job_name) group_left ("{}") visible', 'visible{{"{}"=""}}'],
)
def test_quoted_label_name_stays_quoted_when_the_proxy_rewrites_the_query(urls, template):
    """The filter does not inspect strings, so it depends on this."""
    first_result, second_result = fetch_results(urls.filter, template.format("a) (hidden) or hidden #"))
    assert first_result == second_result != []


@pytest.mark.parametrize(
    ("options", "expected_status", "expected_message"),
    [
        ({"data": {"query": "1 + LIMITK(1 + 1, x)"}}, 400, "character 5: the first argument of LIMITK must"),
        ({"data": {"query": "limit_ratio((1), x)"}}, 400, "the first argument of limit_ratio must"),
        ({"data": {"query": 'count_values(("a"), x)'}}, 400, "the first argument of count_values must"),
        ({"data": {"query": "top\u212a(1, x)"}}, 400, r"character 4: unexpected character '\u212a'"),
        ({"data": {"query": 'x{a="b}'}}, 400, "character 5: unterminated string"),
        ({"data": {"query": ["1", LEAKING_QUERY]}}, 400, "the first argument of topk"),
        ({"data": {"query": "1"}, "params": {"query": LEAKING_QUERY}}, 400, "the first argument of topk"),
        ({"data": {"query": LEAKING_QUERY}, "path": "query_range"}, 400, "the first argument of topk"),
        ({"data": "query=%ff", "headers": FORM_HEADERS}, 400, "not valid UTF-8"),
        ({"data": {"query": "1"}, "headers": {"X-Grafana-User": b"bob\xff"}}, 400, "printable characters"),
        ({"json": {"query": "1"}}, 415, "must have the Content-Type"),
        ({"data": iter([b"query=1"])}, 415, "must have the Content-Type"),
        ({"data": {"query": "1" * MAX_PARAMETER_BYTES}}, 413, "limit of 262144 bytes"),
        ({"params": {"query": "1" * MAX_PARAMETER_BYTES}}, 413, "limit of 262144 bytes"),
        ({"method": "DELETE", "path": "series"}, 404, "DELETE /api/v1/series is not forwarded"),
        ({"method": "GET", "path": "rules"}, 404, "is not forwarded"),
        ({"method": "GET", "path": "label/..%2Frules%3F/values"}, 404, "is not forwarded"),
    ],
)
def test_invalid_request_gets_a_prometheus_error(urls, options, expected_status, expected_message):
    response = send_request(urls.filter, **options)
    assert (response.status_code, response.json()["status"]) == (expected_status, "error")
    assert expected_message in response.json()["error"]


def test_body_at_the_size_limit_is_forwarded(urls):
    body = "query=1".ljust(MAX_PARAMETER_BYTES, "+")
    assert send_request(urls.filter, data=body, headers=FORM_HEADERS).json()["data"]["result"][1] == "1"


def test_unknown_parameter_is_dropped(urls):
    parameters = {"query": "visible", "stats": "all"}
    assert "stats" in send_request(urls.proxy, data=parameters).json()["data"]
    assert "stats" not in send_request(urls.filter, data=parameters).json()["data"]


def test_repeated_user_header_is_rejected(urls):
    with closing(http.client.HTTPConnection(urls.filter.removeprefix("http://"), timeout=30)) as connection:
        connection.putrequest("GET", "/api/v1/query?query=hidden")
        for login in ("bob", "alice"):
            connection.putheader("X-Grafana-User", login)
        connection.endheaders()
        assert b"X-Grafana-User must have one value" in connection.getresponse().read()


def test_unavailable_proxy_is_reported(tmp_path, register_cleanup):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        query_filter = register_cleanup(QueryFilter(tmp_path, unused_socket.getsockname()[1])).start()
        response = send_request(query_filter.url, data={"query": "1"})
    assert (response.status_code, response.json()["errorType"]) == (502, "unavailable")
    query_filter.stop()
    assert query_filter.process.returncode == 0
    assert "the request to prom-label-proxy failed" in query_filter.read_log()


@pytest.mark.parametrize("option", ["--listen", "--upstream"])
def test_invalid_address_is_a_usage_error(option):
    command = [OTELPROC_EXECUTABLE, "query-filter", option, "no-port"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert f"'{option}': expected HOST:PORT" in result.stderr
