"""Renders the pages of a `ProcessorHarness` through the report API, and parses them."""

from functools import partial
from urllib.parse import parse_qsl, urlsplit

from otelproc.reports.model import Caller, ReportProvider
from otelproc.service.config import StatusConfig
from otelproc.web.pages.context import Links, PageContext
from otelproc.web.pages.node import render_node_page
from otelproc.web.pages.overview import render_overview_page
from otelproc.web.report_api import ReportApi
from support.html_documents import parse_html


def parse_main_element(html):
    return parse_html(html).find("body/main")


def get_text(element):
    return " ".join("".join(element.itertext()).split())


def find_by_class(element, css_class):
    return [child for child in element.iter() if css_class in child.get("class", "").split()]


def get_facts(element):
    return {get_text(item[0]): get_text(item[1]) for item in element.iterfind(".//dl/div")}


def get_column(element, section_id, key):
    cells = find_by_class(element.find(f".//*[@id='{section_id}']"), f"key-{key}")
    return [get_text(cell) for cell in cells if cell.tag == "td"]


def get_link_query(link):
    return dict(parse_qsl(urlsplit(link.get("href")).query))


def create_page_context(harness, root, query, username=None, **path_parameters):
    handlers = {}
    for component in (*harness._registry.list_extensions(), *harness._components):
        if isinstance(component, ReportProvider):
            handlers = {**component.get_report_handlers(), **handlers}
    build_report = partial(ReportApi(StatusConfig(), handlers, {}).build_report, caller=Caller(username))
    return PageContext(build_report, Links(root, query), query, path_parameters)


def render_overview(harness, username=None, **query):
    return harness.run(render_overview_page(create_page_context(harness, "./", query, username)))


def render_node(harness, node, username=None, **query):
    return harness.run(render_node_page(create_page_context(harness, "../", query, username, node=node)))
