"""The names under which the built-in maps are stored in state.db. These values must never change."""

from enum import StrEnum


class MapName(StrEnum):
    ALLOCATION_EMISSIONS = "beats"
    ALLOCATION_SERIES = "allocations"
    DELTA_TOTALS = "totals"
    EXPORTER_IDENTITY = "identity"
    FINISHED_REQUESTS = "finished"
    GPU_MAPPINGS = "gpu mappings"
    HEALTH_SERIES = "series"
    INDEX_MISMATCHES_FORMAT_1 = "shifts"
    JOB_IDS = "job ids"
    LABEL_VERSIONS = "label versions"
    NAMES = "names"
    NODES = "nodes"
    NODE_HEALTH = "charts"
    NODE_MOVES = "moves"
    NODE_USAGE = "node accounts"
    OPEN_FINDINGS = "open findings"
    OPEN_RUNS = "open runs"
    QUEUE_POSITIONS = "queues"
    RUNS_FORMAT_1 = "runs"
    SACCT_SENT_RECORDS = "sent"
    SACCT_WATERMARKS = "marks"
    SERIES_GROUPS = "groups"
    USAGE_FORMAT_1 = "books"
