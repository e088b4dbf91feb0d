"""Builders for panels, variables and dashboards, on top of the Grafana Foundation SDK.

Widths are in grid columns, of which a dashboard has 24.
"""

import json
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import dashboard, heatmap, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models

DATA_SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")


def _build_panel(
    panel_module: Any, title: str, unit: str, width: int, queries: dict[str, str], *, is_instant: bool
) -> Any:
    """Build a panel of the type in `panel_module`. `queries` maps each legend to a PromQL expression."""
    height = 3 if panel_module is stat else 8
    panel = panel_module.Panel().title(title).datasource(DATA_SOURCE).unit(unit).span(width).height(height)
    for index, (legend, expression) in enumerate(queries.items()):
        query = prometheus.Dataquery().expr(expression).ref_id(ascii_uppercase[index]).legend_format(legend)
        query = query.instant() if is_instant else query.range()
        panel.with_target(query.format("table") if panel_module is table else query)
    return panel


def build_stat(title: str, unit: str, expression: str, width: int = 4) -> Any:
    panel = _build_panel(stat, title, unit, width, {title: expression}, is_instant=True)
    return panel.color_mode("none").graph_mode("none")


def build_label_stat(title: str, label: str, expression: str) -> Any:
    """Build a panel that shows the values of `label` in the result of `expression`."""
    queries = {"{{" + label + "}}": f"group by ({label}) ({expression})"}
    panel = _build_panel(stat, title, "none", 4, queries, is_instant=True)
    return panel.text_mode("name").color_mode("none").graph_mode("none")


def build_graph(title: str, unit: str, queries: dict[str, str], width: int = 12) -> Any:
    return _build_panel(timeseries, title, unit, width, queries, is_instant=False).min(0)


def build_heatmap(title: str, legend: str, expression: str, width: int = 12) -> Any:
    """Build a heatmap of ratios from 0 to 1."""
    panel = _build_panel(heatmap, title, "percentunit", width, {legend: expression}, is_instant=False)
    colors = (
        heatmap.HeatmapColorOptions()
        .scheme("Oranges")
        .fill("dark-orange")
        .exponent(0.5)
        .steps(64)
        .reverse(False)
    )
    panel.calculate(False).color(colors.min(0).max(1))
    # Grafana's default filter hides zeros, so idle GPUs would look like missing data.
    panel.filter_values(heatmap.FilterValueRange().le(-1))
    return panel.cell_values(heatmap.CellValues().unit("percentunit"))


def build_table(
    title: str, columns: dict[str, tuple[str, str]], width: int = 24, link: tuple[str, str] | None = None
) -> Any:
    """Build a table that is sorted by its first column, in descending order.

    `columns` maps each heading to a unit and a PromQL expression. `link` is a label name and the URL that
    the label's cells link to.
    """
    queries = {heading: expression for heading, (_, expression) in columns.items()}
    panel = _build_panel(table, title, "none", width, queries, is_instant=True)
    if len(columns) > 1:
        value_fields = [f"Value #{ref_id}" for ref_id in ascii_uppercase[: len(columns)]]
    else:
        value_fields = ["Value"]
    transformations = {
        "merge": {},
        "organize": {
            "excludeByName": {"Time": True},
            "renameByName": dict(zip(value_fields, columns, strict=True)),
        },
        "sortBy": {"sort": [{"field": next(iter(columns)), "desc": True}]},
    }
    for name, options in transformations.items():
        panel.with_transformation(models.DataTransformerConfig(id_val=name, options=options))
    for heading, (unit, _) in columns.items():
        panel.override_by_name(heading, [models.DynamicConfigValue(id_val="unit", value=unit)])
    if link:
        label, url = link
        links = [{"title": "Open", "url": url}]
        panel.override_by_name(label, [models.DynamicConfigValue(id_val="links", value=links)])
    return panel


def build_query_variable(name: str, query: str, *, is_multi_value: bool = True) -> Any:
    variable = dashboard.QueryVariable(name).label(name.title()).datasource(DATA_SOURCE).query(query)
    variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(models.VariableSort.NATURAL_ASC)
    return variable.multi(True).include_all(True).all_value(".*") if is_multi_value else variable


def build_text_variable(name: str, title: str) -> Any:
    return dashboard.TextBoxVariable(name).label(title)


def render_dashboard(
    name: str,
    title: str,
    time_range: str,
    variables: list[Any],
    panels: list[Any],
    collapsed_rows: dict[str, list[Any]] | None = None,
) -> str:
    """Return the JSON of the dashboard otelproc-`name`. `collapsed_rows` maps row titles to panels."""
    builder = dashboard.Dashboard(title).uid(f"otelproc-{name}").tags(["otelproc"])
    builder.time(f"now-{time_range}", "now")
    link = dashboard.DashboardLink("otelproc").type("dashboards").tags(["otelproc"])
    builder.link(link.keep_time(True).include_vars(True))
    builder.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    for variable in variables:
        builder.with_variable(variable)
    for panel in panels:
        builder.with_panel(panel)
    for row_title, row_panels in (collapsed_rows or {}).items():
        row = dashboard.Row(row_title).collapsed(True)
        for panel in row_panels:
            row.with_panel(panel)
        builder.with_row(row)
    document = json.loads(JSONEncoder().encode(builder.build()))
    all_panels = [panel for parent in document["panels"] for panel in (parent, *parent.get("panels", []))]
    for panel_id, panel in enumerate(all_panels, 1):
        panel["id"] = panel_id
        if panel["type"] == "timeseries":
            panel["options"] = {"legend": {"showLegend": True, "displayMode": "list", "placement": "bottom"}}
    return json.dumps(document, indent=1, sort_keys=True) + "\n"
