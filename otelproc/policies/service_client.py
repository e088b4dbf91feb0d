"""The requests of `otelproc enforce` to the running service."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from otelproc.accounting.action_history import PolicyAction
from otelproc.accounting.policy_evidence import EvidenceSnapshot
from otelproc.reports.history_commands import CommandClient
from otelproc.reports.model import QueryError


class ServiceClient:
    def __init__(self, command_client: CommandClient) -> None:
        self._client = command_client
        self._lease = ""

    @contextmanager
    def hold_lease(self) -> Iterator[None]:
        """Every request renews the lease, and raises QueryError if it was lost."""
        self._lease = self._client.send_command("enforce/acquire", {})["lease"]
        try:
            yield
        finally:
            with suppress(QueryError):  # The lease also expires.
                self._client.send_command("enforce/release", {"lease": self._lease})

    def fetch_evidence(self, **filters: str) -> EvidenceSnapshot:
        response = self._client.send_command("enforce/evidence", {"lease": self._lease, **filters})
        return msgspec.convert(response["snapshot"], EvidenceSnapshot)

    def record_actions(self, actions: Sequence[PolicyAction]) -> None:
        """Return after the service has committed `actions`."""
        self._client.send_command("enforce/actions", {"lease": self._lease}, msgspec.msgpack.encode(actions))
