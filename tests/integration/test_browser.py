"""The pages in a real Chromium. Every page that a test opens is also checked by the `page` fixture."""

import csv
import re
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from support import fakes
from support.browser_site import MARKUP_NAME, PROXY_PREFIX, AuthenticatingProxy, Site, open_tunnel_as_alice
from support.environment import require_executable
from support.process import run_cli

pytestmark = pytest.mark.xdist_group("browser")

# The default period of the usage page is the current month, which may have only just begun.
PAGE_PATHS = ("", "jobs", "jobs/101", "jobs/105", "jobs/770204", "nodes/n1", "usage?since=7d")
BOB_JOB_IDS = ("770202", "770204")
BOB_TEXTS = {"bob", "confidential", "secret-model", "secret-notebook", *BOB_JOB_IDS}
UNUSED_JOB_ID = "770998"
SHARED_PATHS = (
    "",
    "nodes/n1",
    "jobs",
    "jobs?state=running",
    "jobs?nodes=n2",
    "jobs?partition=batch&sort=-gpu_hours&limit=1000",
    "jobs?username=bob",
    "jobs?username=alice,bob",
    "jobs?account=confidential",
    "usage?since=7d",
    "usage?since=7d&by=account",
    "usage?since=7d&by=account&username=bob",
    "usage.csv?since=7d&by=account,user",
    "usage.csv?since=7d&account=confidential",
    "api/v1/gpus",
    "api/v1/gpus?username=bob",
    "api/v1/jobs",
    "api/v1/jobs?username=bob",
    "api/v1/jobs?idle_for=600",
    "api/v1/usage?by=account,user",
    "api/v1/usage?by=run",
    "api/v1/check",
    "api/v1/check?since=1",
)
"""Each of these shows something of bob's to an administrator."""
JOB_PATHS = ("jobs/{}", "jobs/{}?cluster=lab", "jobs?id={}", "api/v1/job?job={}", "api/v1/link?job={}")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    require_executable("chromium")
    with closing(fakes.FakeSlurm()) as slurm, closing(Site(tmp_path_factory.mktemp("site"), slurm)) as site:
        site.start()
        yield site


@pytest.fixture(scope="module")
def browser(site):
    """`site` must start first, because it cannot run its event loop beside Playwright's."""
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_executable("chromium"))


@pytest.fixture(scope="module")
def browser_tab(browser):
    return browser.new_page()


@pytest.fixture
def page(browser_tab):
    """Fail the test on a console error, a CSP violation, a dialog or a request to another origin."""
    problems = []

    def record_console_message(message):
        # Chromium logs the status of an error page. The tests assert the statuses themselves.
        is_status_message = re.match(r"Failed to load resource: .* status of 40[034]", message.text)
        if not (is_status_message and message.location["url"] in navigation_urls):
            problems.append(f"console: {message.text}")

    def record_request(request):
        if request.is_navigation_request() and not request.frame.parent_frame:
            navigation_urls.add(request.url)
            if urlsplit(request.url).hostname in ("127.0.0.1", None):
                return
        problems.append(f"request: {request.url}")

    def record_dialog(dialog):
        problems.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    navigation_urls = set()
    listeners = {
        "console": record_console_message,
        "request": record_request,
        "dialog": record_dialog,
        "pageerror": lambda error: problems.append(f"error: {error}"),
    }
    for event, listener in listeners.items():
        browser_tab.on(event, listener)
    browser_tab.set_viewport_size({"width": 1280, "height": 800})
    browser_tab.emulate_media(color_scheme="light")
    yield browser_tab
    for event, listener in listeners.items():
        browser_tab.remove_listener(event, listener)
    assert problems == []


@pytest.fixture(scope="module")
def admin_url(site):
    """The user that runs otelproc is an administrator."""
    return f"{site.service.status_url}/"


@pytest.fixture(scope="module")
def proxy_url(site):
    with closing(AuthenticatingProxy(site.service.status_url)) as proxy:
        yield f"{proxy.url}{PROXY_PREFIX}/"


@pytest.fixture(scope="module")
def tunnel_url(site):
    with open_tunnel_as_alice(site.service.status_port) as url:
        yield f"{url}/"


@pytest.fixture(params=["proxy_url", "tunnel_url"])
def alice_url(request):
    return request.getfixturevalue(request.param)


def open_page(page, url):
    assert page.goto(url).status == 200, page.content()


def get_link(scope, name):
    return scope.get_by_role("link", name=name, exact=isinstance(name, str)).first


def navigate_by_click(page, locator):
    with page.expect_navigation():
        locator.click()


def expect_heading(page, text):
    expect(page.get_by_role("heading", level=1)).to_contain_text(text)


def list_job_ids(page):
    return page.get_by_role("table").get_by_role("link", name=re.compile(r"^\d+$")).all_inner_texts()


def apply_filters(page, **values_by_label):
    form = page.get_by_role("form", name="Filters")
    for label, value in values_by_label.items():
        form.get_by_role("textbox", name=label, exact=True).fill(value)
    navigate_by_click(page, form.get_by_role("button", name="Apply"))


def download_csv(page):
    with page.expect_download() as download_info:
        get_link(page, "Download CSV").click()
    assert download_info.value.suggested_filename == "usage.csv"
    return list(csv.DictReader(download_info.value.path().read_text().splitlines()))


def focus_by_keyboard(page, locator):
    """Press Tab until `locator` has the focus, which must be visible."""
    element = locator.element_handle()
    for _ in range(100):
        page.keyboard.press("Tab")
        if element.evaluate("element => element === document.activeElement"):
            expect(locator).not_to_have_css("outline-style", "none")
            return
    pytest.fail(f"{locator} cannot be reached with Tab")


def press_enter(page):
    with page.expect_navigation():
        page.keyboard.press("Enter")


def find_bob_texts(text):
    return {bob_text for bob_text in BOB_TEXTS if re.search(rf"\b{bob_text}\b", text)}


def run_site_cli(site, *arguments):
    result = run_cli(*arguments, "--endpoint", f"127.0.0.1:{site.service.status_port}")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_links_lead_through_every_page(page, alice_url):
    open_page(page, alice_url)
    navigate_by_click(page, get_link(page, re.compile(r"^n1\b")))
    expect_heading(page, "n1")
    navigate_by_click(page, get_link(page, "105"))
    expect_heading(page, "Job 105")
    navigate_by_click(page, get_link(page, "Jobs"))
    navigate_by_click(page, get_link(page, "101"))
    expect_heading(page, "Job 101: train")
    for quantity in ("utilization", "memory", "power"):
        expect(page.get_by_role("img", name=re.compile(quantity, re.IGNORECASE)).first).to_be_visible()
    navigate_by_click(page, get_link(page, "n1"))
    expect_heading(page, "n1")
    navigate_by_click(page, get_link(page, "Usage"))
    expect_heading(page, "Usage")
    navigate_by_click(page, get_link(page, "Overview"))
    assert page.url == alice_url


def test_keyboard_alone_navigates_and_filters(page, admin_url):
    open_page(page, admin_url)
    focus_by_keyboard(page, get_link(page, "Jobs"))
    press_enter(page)
    page.keyboard.press("Tab")
    skip_link = get_link(page, re.compile("^Skip"))
    expect(skip_link).to_be_focused()
    expect(skip_link).to_be_in_viewport()
    press_enter(page)
    page.keyboard.press("Tab")
    expect(page.get_by_role("main").locator(":focus")).to_have_count(1)
    focus_by_keyboard(page, page.get_by_role("textbox", name="User"))
    page.keyboard.type("bob")
    press_enter(page)
    assert sorted(list_job_ids(page)) == list(BOB_JOB_IDS)
    focus_by_keyboard(page, get_link(page, "770202"))
    press_enter(page)
    expect_heading(page, "Job 770202: secret-model")
    focus_by_keyboard(page, page.get_by_role("textbox", name="Job ID"))
    page.keyboard.type("101")
    press_enter(page)
    expect_heading(page, "Job 101: train")


def test_filters_and_sorting_combine(page, admin_url):
    open_page(page, f"{admin_url}jobs")
    assert sorted(list_job_ids(page)) == ["101", "103", "105", *BOB_JOB_IDS]
    navigate_by_click(page, get_link(page, re.compile("^Utilization")))
    assert list_job_ids(page) == ["105", "101", "770202", "103", "770204"]
    apply_filters(page, User="alice")
    assert list_job_ids(page) == ["105", "101", "103"]
    navigate_by_click(page, get_link(page, re.compile("^Utilization")))
    assert list_job_ids(page) == ["103", "101", "105"]
    expect(page.get_by_role("columnheader", name="Utilization")).to_have_attribute("aria-sort", "ascending")
    page.get_by_role("combobox", name="State").select_option(label="Ended")
    apply_filters(page)
    assert list_job_ids(page) == ["103", "101"]
    page.get_by_text("More filters").click()
    apply_filters(page, User="", Nodes="n2")
    assert list_job_ids(page) == ["770202"]
    apply_filters(page, Since="soon")
    expect(page.get_by_role("alert")).to_contain_text("soon")


def test_csv_download_has_the_filtered_usage(page, admin_url):
    open_page(page, f"{admin_url}usage")
    page.get_by_role("combobox", name="Group by").select_option(label="Account and user")
    page.get_by_text("More filters").click()
    apply_filters(page, Since="7d", QOS="normal")
    keys = ("gpu_hours", "utilization", "energy_kwh", "cost")
    rows = {
        (row["account"], row["username"]): [float(row[key]) for key in keys] for row in download_csv(page)
    }
    # alice had 2 GPU-hours at 80% and 0.5 at 40%. A GPU-hour takes 0.5 kWh and costs 2.
    assert rows == {
        ("vision", "alice"): pytest.approx([2.5, 0.72, 1.25, 5]),
        ("confidential", "bob"): pytest.approx([4, 0.5, 2, 8]),
    }
    expect(page.get_by_role("row").filter(has_text="alice")).to_contain_text("72%")


@pytest.mark.parametrize("path", [*PAGE_PATHS, f"jobs/{UNUSED_JOB_ID}"])
def test_page_fits_a_phone_and_follows_the_theme(page, admin_url, path):
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.goto(admin_url + path).ok == (path in PAGE_PATHS)
    for summary in page.locator("details:not([open]) > summary").element_handles():
        summary.evaluate("summary => summary.click()")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    read_text_color = "getComputedStyle(document.querySelector('h1')).color"
    light_color = page.evaluate(read_text_color)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(read_text_color) != light_color


@pytest.mark.parametrize("path", ["jobs", "jobs/103", "nodes/n1"])
def test_markup_in_job_name_stays_text(page, admin_url, path):
    open_page(page, admin_url + path)
    expect(page.get_by_text(MARKUP_NAME).first).to_be_visible()
    expect(page.locator("img[src=x]")).to_have_count(0)


def test_content_security_policy_blocks_injected_script_and_style(browser, admin_url):
    """This also shows that Chromium reports a violation on the console, on which `page` relies."""
    with closing(browser.new_page()) as page:
        open_page(page, f"{admin_url}jobs")
        for tag_name, text in [("script", "document.title = 'injected'"), ("style", "h1 { display: none }")]:
            with page.expect_console_message(lambda message: "Content Security Policy" in message.text):
                page.evaluate(
                    "([name, textContent]) => document.body.append("
                    "Object.assign(document.createElement(name), { textContent }))",
                    [tag_name, text],
                )
        assert page.title() != "injected"
        expect(page.get_by_role("heading", level=1)).to_be_visible()


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [(["job", "103"], MARKUP_NAME), (["jobs"], MARKUP_NAME), (["usage", "--since", "7d"], "alice")],
    ids=["job", "jobs", "usage"],
)
def test_html_file_is_self_contained(page, site, tmp_path, arguments, expected_text):
    path = tmp_path / "report.html"
    path.write_text(run_site_cli(site, *arguments, "--format", "html"))
    page.goto(path.as_uri())
    expect(page.get_by_text(expected_text).first).to_be_visible()
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.styleSheets.length") == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    expect(page.locator("a[href]:not([href^='#']), form")).to_have_count(0)


def test_alice_finds_nothing_of_bob_in_shared_views(page, admin_url, alice_url):
    """The responses are searched as source text, which includes tooltips and the targets of links."""
    for path in SHARED_PATHS:
        echoed_texts = find_bob_texts(path)
        assert find_bob_texts(page.request.get(admin_url + path).text()) - echoed_texts, path
        response = page.request.get(alice_url + path)
        assert response.status in (200, 400), path
        assert find_bob_texts(response.text()) <= echoed_texts, path
    for path in ("nodes/n2", "api/v1/doctor", "metrics", "jobs?sort=unknown", "nodes/unknown"):
        assert find_bob_texts(page.request.get(alice_url + path).text()) == set(), path


def test_alice_gets_only_her_own_totals(page, alice_url):
    open_page(page, f"{alice_url}jobs")
    assert sorted(list_job_ids(page)) == ["101", "103", "105"]
    # A partition's name does not identify bob, but its total could include his hours.
    open_page(page, f"{alice_url}usage?since=7d&by=partition&qos=normal")
    assert [(row["partition"], float(row["gpu_hours"])) for row in download_csv(page)] == [("batch", 2.5)]
    open_page(page, f"{alice_url}usage?since=7d&by=partition&nodes=n2")
    assert download_csv(page) == []


@pytest.mark.parametrize("path", JOB_PATHS)
def test_alice_cannot_tell_bobs_job_from_an_unused_id(page, alice_url, path):
    def fetch_response(job_id):
        response = page.request.get(alice_url + path.format(job_id))
        return response.status, re.sub(rf"{job_id}|\d{{4}}-\d\d-\d\d \d\d:\d\d", "", response.text())

    assert fetch_response("101")[0] == 200
    status, text = fetch_response(UNUSED_JOB_ID)
    assert status in (400, 404)
    for job_id in BOB_JOB_IDS:
        assert fetch_response(job_id) == (status, text)


def test_signed_link_opens_only_its_own_job(page, alice_url):
    link_url = re.search(r'http://[^"]+', page.request.get(f"{alice_url}api/v1/link?job=101").text())[0]
    # This browser belongs to an administrator, whose rights must not apply to a request with a token.
    open_page(page, link_url)
    expect_heading(page, "Job 101: train")
    for job_id in BOB_JOB_IDS:
        assert page.goto(link_url.replace("/jobs/101", f"/jobs/{job_id}")).status == 403
        assert find_bob_texts(page.content()) <= {job_id}
    token_query = urlsplit(link_url).query
    for path in ("", "jobs", "jobs/103", "jobs/770202", "nodes/n1", "usage", "usage.csv"):
        response = page.request.get(f"{alice_url}{path}?{token_query}")
        assert (response.status, find_bob_texts(response.text()) - {"770202"}) == (403, set()), path
    for path in ("jobs/101?job=770202&id=770202&username=bob", "api/v1/job?job=770202"):
        assert "secret-model" not in page.request.get(f"{alice_url}{path}&{token_query}").text(), path


def test_alice_cannot_name_herself_bob(page, tunnel_url):
    response = page.request.get(f"{tunnel_url}jobs/770202", headers={"X-Forwarded-User": "bob"})
    assert response.status == 403
    assert "secret-model" not in response.text()
