"""The `resend` command, which queues again or deletes the requests that a backend refused."""

from collections.abc import Mapping, Sequence
from urllib.parse import parse_qsl

from otelproc.reports.model import Column, CommandHandler, QueryError, Report
from otelproc.service.sending_queue import SendingQueue

_COLUMNS = [Column("queue", "Queue"), Column("points", "Points", "number"), Column("action", "Action")]


def build_resend_handler(sending_queues: Sequence[SendingQueue]) -> CommandHandler:
    async def resend_requests(query: Mapping[str, str], body: bytes) -> Report:
        parameters = {**query, **dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))}
        exporter_id = parameters.get("exporter")
        rows = []
        for queue in sending_queues:
            if exporter_id not in (None, queue.exporter_id):
                continue
            if "discard" in parameters:
                point_count = queue.refused_requests.discard_requests()
                action = "deleted"
            else:
                point_count = queue.resend_refused_requests()
                action = "queued again"
            rows.append({"queue": queue.name, "points": point_count, "action": action})
        if not rows:
            qualifier = "" if exporter_id is None else f" with the id {exporter_id!r}"
            raise QueryError(f"no exporter{qualifier} has a sending queue")
        return Report(_COLUMNS, rows)

    return resend_requests
