import pytest

from support.forward_proxy import PROXY_VARIABLES


@pytest.fixture(autouse=True)
def remove_proxy_variables(monkeypatch):
    for name in PROXY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
