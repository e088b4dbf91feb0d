"""Generate the rule GpuAllocationIdle in config/prometheus/alerts.yaml from the idle-job constants."""

import re
from pathlib import Path

from otelproc.accounting import names
from otelproc.accounting.idle import ALERT_AFTER_SECONDS, MAX_EVIDENCE_AGE_SECONDS

ALERTS_PATH = Path(__file__).parents[1] / "config/prometheus/alerts.yaml"


def build_rule() -> str:
    metric_name, _ = names.IDLE_EVIDENCE_METRICS[0]
    idle_duration = f'last_over_time({metric_name}{{het_job_id=""}}[{MAX_EVIDENCE_AGE_SECONDS}s])'
    job_labels = "slurm_cluster, job_id, username, account"
    summary = "Job {{ $labels.job_id }} of {{ $labels.username }} has not used its GPUs"
    return f"""\
      - alert: GpuAllocationIdle
        # `make generated` writes this rule. As in `otelproc jobs --idle`, each of the job's nodes must have
        # been observed to be idle. Heterogeneous jobs are excluded, since their components have separate IDs.
        expr: |
          min by ({job_labels}) ({idle_duration}) >= {ALERT_AFTER_SECONDS}
          and on (slurm_cluster, job_id) (
            count_values by (slurm_cluster, job_id) ("num_nodes", count by (slurm_cluster, job_id) (
              group by (slurm_cluster, job_id, slurm_node) ({idle_duration})
            ))
            and on (slurm_cluster, job_id, num_nodes) slurm_gpu_allocation
          )
        labels: {{severity: warning}}
        annotations:
          summary: {summary} for {ALERT_AFTER_SECONDS // 60} minutes.
"""


def replace_rule(text: str) -> str:
    pattern = r" +- alert: GpuAllocationIdle\n.*?(?= {6}- alert: )"
    return re.sub(pattern, lambda _: build_rule(), text, count=1, flags=re.DOTALL)


if __name__ == "__main__":
    ALERTS_PATH.write_text(replace_rule(ALERTS_PATH.read_text()))
