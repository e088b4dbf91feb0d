"""The committed dashboards, and the parts of Grafana's query handling that the tests reproduce."""

import json
import re

from support.environment import REPOSITORY_ROOT

DASHBOARDS = {
    path.stem: json.loads(path.read_text())
    for path in (REPOSITORY_ROOT / "config/grafana/dashboards").glob("*.json")
}
VARIABLES = {"cluster": "lab", "job": "101", "__range": "1800s", "__rate_interval": "60s"}


def list_panels(dashboard):
    return [panel for entry in dashboard["panels"] for panel in entry.get("panels", [entry])]


def substitute_variables(query, variables=VARIABLES):
    """A variable that is not in `variables` has the value All."""
    return re.sub(r"\$(\w+)", lambda match: variables.get(match[1], ".*"), query)


def parse_variable_query(variable, variables=VARIABLES):
    """Return the selector and the label name of the variable's `label_values` query."""
    query = substitute_variables(variable["query"], variables)
    return re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
