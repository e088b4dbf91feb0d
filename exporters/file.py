"""The `file` exporter. Like the Collector's, it appends one OTLP/JSON request per line to a file."""

import asyncio
import os
from pathlib import Path

from otelproc.component import Context, Payload, RetryableError
from otelproc.otlp.json_codec import convert_protobuf_to_json
from otelproc.otlp.packed_request import unpack_record

from .otlp.base import BatchingConfig, OtlpExporter


class FileExporterConfig(BatchingConfig):
    path: Path
    """Requests are appended to this file. It is reopened for each write, so logrotate may move it at any
    time."""


class FileExporter(OtlpExporter):
    Config = FileExporterConfig

    def __init__(self, config: FileExporterConfig, context: Context) -> None:
        super().__init__(config, context)
        self._path = config.path

    def _append_request(self, body: bytes) -> None:
        line = convert_protobuf_to_json(self._codec.request_class.FromString(body)).encode() + b"\n"
        with self._path.open("a+b") as file:
            # A crash can leave an unterminated line, which must not corrupt the next one.
            size_bytes = file.seek(0, os.SEEK_END)
            if size_bytes and os.pread(file.fileno(), 1, size_bytes - 1) != b"\n":
                line = b"\n" + line
            file.write(line)
            file.flush()
            os.fsync(file.fileno())

    async def send(self, payload: Payload) -> None:
        try:
            await asyncio.to_thread(self._append_request, unpack_record(payload.body))
        except OSError as error:
            raise RetryableError(f"cannot write {self._path}: {error.strerror}") from None
