rule_files: [../../config/prometheus/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: the idle alert fires only for a job that is measured as idle on all of its nodes
    interval: 1m
    input_series:
      # Job 1 is idle on both of its nodes.
      - {series: 'slurm_gpu_allocation{slurm_cluster="c",slurm_node="n1",job_id="1",username="alice",account="vision",num_nodes="2"}', values: 1+0x40}
      - {series: 'slurm_job_idle_duration_seconds{slurm_cluster="c",slurm_node="n1",job_id="1",username="alice",account="vision",num_nodes="2"}', values: 0+60x40}
      - {series: 'slurm_gpu_allocation{slurm_cluster="c",slurm_node="n2",job_id="1",username="alice",account="vision",num_nodes="2"}', values: 1+0x40}
      - {series: 'slurm_job_idle_duration_seconds{slurm_cluster="c",slurm_node="n2",job_id="1",username="alice",account="vision",num_nodes="2"}', values: 0+60x40}
      # Job 2 is active for a minute on one node.
      - {series: 'slurm_gpu_allocation{slurm_cluster="c",slurm_node="n1",job_id="2",username="alice",account="vision",num_nodes="2"}', values: 1+0x40}
      - {series: 'slurm_job_idle_duration_seconds{slurm_cluster="c",slurm_node="n1",job_id="2",username="alice",account="vision",num_nodes="2"}', values: 0+60x40}
      - {series: 'slurm_gpu_allocation{slurm_cluster="c",slurm_node="n2",job_id="2",username="alice",account="vision",num_nodes="2"}', values: 1+0x40}
      - {series: 'slurm_job_idle_duration_seconds{slurm_cluster="c",slurm_node="n2",job_id="2",username="alice",account="vision",num_nodes="2"}', values: 0+60x20 0+60x19}
      # The idle duration series of job 3 ends after 31 minutes.
      - {series: 'slurm_gpu_allocation{slurm_cluster="c",slurm_node="n1",job_id="3",username="alice",account="vision",num_nodes="1"}', values: 1+0x40}
      - {series: 'slurm_job_idle_duration_seconds{slurm_cluster="c",slurm_node="n1",job_id="3",username="alice",account="vision",num_nodes="1"}', values: 0+60x31}
      # Only one of the two nodes of job 4 reports.
      - {series: 'slurm_gpu_allocation{slurm_cluster="c",slurm_node="n1",job_id="4",username="alice",account="vision",num_nodes="2"}', values: 1+0x40}
      - {series: 'slurm_job_idle_duration_seconds{slurm_cluster="c",slurm_node="n1",job_id="4",username="alice",account="vision",num_nodes="2"}', values: 0+60x40}
      # Job 5 is a component of a heterogeneous job.
      - {series: 'slurm_gpu_allocation{slurm_cluster="c",slurm_node="n1",job_id="5",username="alice",account="vision",num_nodes="1"}', values: 1+0x40}
      - {series: 'slurm_job_idle_duration_seconds{slurm_cluster="c",slurm_node="n1",job_id="5",username="alice",account="vision",num_nodes="1",het_job_id="5"}', values: 0+60x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: GpuAllocationIdle}
      - eval_time: 35m
        alertname: GpuAllocationIdle
        exp_alerts:
          - exp_labels: {severity: warning, slurm_cluster: c, job_id: "1", username: alice, account: vision}
            exp_annotations: {summary: Job 1 of alice has not used its GPUs for 30 minutes.}
  - name: the unallocated-use alert fires only for an active GPU whose state is free
    interval: 1m
    input_series:
      - {series: 'slurm_gpu_utilization_ratio{slurm_node="n1",gpu="0",gpu_state="free"}', values: 0.9+0x20}
      - {series: 'slurm_gpu_utilization_ratio{slurm_node="n1",gpu="1"}', values: 0.9+0x20}
      - {series: 'slurm_gpu_allocation{slurm_node="n1",gpu="1"}', values: 1+0x20}
      - {series: 'slurm_gpu_utilization_ratio{slurm_node="n1",gpu="2",gpu_state="unknown"}', values: 0.9+0x20}
      - {series: 'slurm_gpu_utilization_ratio{slurm_node="n1",gpu="3",gpu_state="free"}', values: 0+0x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: GpuBusyWithNoJob}
      - eval_time: 15m
        alertname: GpuBusyWithNoJob
        exp_alerts:
          - exp_labels: {severity: warning, slurm_node: n1, gpu: "0"}
            exp_annotations: {summary: "GPU 0 of n1 is active, but is not allocated to a job."}
  - name: the self-monitoring alerts fire on low coverage and on a growing queue
    interval: 1m
    input_series:
      - {series: otelproc_attribution_coverage_ratio, values: 1+0x9 0.5+0x30}
      - {series: 'otelproc_queue_bytes{queue="growing"}', values: 0+5x40}
      - {series: 'otelproc_queue_bytes{queue="steady"}', values: 100+0x40}
      - {series: 'otelproc_queue_capacity_bytes{queue="growing"}', values: 1000+0x40}
      - {series: 'otelproc_queue_capacity_bytes{queue="steady"}', values: 1000+0x40}
    alert_rule_test:
      - {eval_time: 15m, alertname: OtelprocCoverageFalling}
      - eval_time: 25m
        alertname: OtelprocCoverageFalling
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Over 5% of GPU samples have an unknown job. Run `otelproc doctor`.}
      - eval_time: 25m
        alertname: OtelprocQueueFilling
        exp_alerts:
          - exp_labels: {severity: critical, queue: growing}
            exp_annotations: {summary: "The queue growing is half full, or will be full within four hours."}
  - name: the health alerts fire on critical and warning levels but not on unknown
    interval: 1m
    input_series:
      - {series: 'slurm_gpu_health{slurm_node="n1",check="gpu_count"}', values: 0 0 2+0x10}
      - {series: 'slurm_gpu_health{slurm_node="n2",check="disk"}', values: 0 0 1+0x10}
      - {series: 'slurm_gpu_health{slurm_node="n3",check="disk"}', values: 3+0x12}
    alert_rule_test:
      - {eval_time: 1m, alertname: GpuHealthCritical}
      - {eval_time: 4m, alertname: GpuHealthWarning}
      - eval_time: 2m
        alertname: GpuHealthCritical
        exp_alerts:
          - exp_labels: {severity: critical, slurm_node: n1, check: gpu_count}
            exp_annotations: {summary: n1 fails the check gpu_count. `otelproc check` lists the affected jobs.}
      - eval_time: 10m
        alertname: GpuHealthWarning
        exp_alerts:
          - exp_labels: {severity: warning, slurm_node: n2, check: disk}
            exp_annotations: {summary: n2 has a warning from the check disk.}
  - name: the data loss alerts fire on refused points but not on filtered points
    interval: 1m
    input_series:
      - {series: 'otelproc_dropped_points_total{component="write",reason="refused"}', values: _x20 8+0x40}
      - {series: 'otelproc_dropped_points_total{component="filter",reason="filtered"}', values: 0+9x60}
      - {series: 'otelproc_refused_points{queue="write metrics"}', values: 0+0x19 8+0x40}
    alert_rule_test:
      - {eval_time: 19m, alertname: OtelprocDroppingPoints}
      - {eval_time: 50m, alertname: OtelprocDroppingPoints}
      - eval_time: 22m
        alertname: OtelprocDroppingPoints
        exp_alerts:
          - exp_labels: {severity: warning, component: write, reason: refused}
            exp_annotations: {summary: write is dropping points (refused). Run `otelproc doctor`.}
      - eval_time: 50m
        alertname: OtelprocRefusedPointsKept
        exp_alerts:
          - exp_labels: {severity: warning, queue: write metrics}
            exp_annotations: {summary: The backend of write metrics has refused points. Fix the cause and run `otelproc resend`.}
  - name: the exporter alert fires only for a node that the check silent does not cover
    interval: 1m
    input_series:
      - {series: 'up{job="gpus",instance="n1:9400",slurm_node="n1"}', values: 0+0x20}
      - {series: 'up{job="gpus",instance="n2:9400",slurm_node="n2"}', values: 0+0x20}
      - {series: 'slurm_gpu_health{slurm_node="n2",check="silent"}', values: 0+0x20}
      - {series: 'up{job="gpus",instance="n3:5000",slurm_node="n3"}', values: 1+0x20}
      - {series: 'up{job="nodes",instance="n3:9100",slurm_node="n3"}', values: 0+0x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: GpuExporterMissing}
      - eval_time: 16m
        alertname: GpuExporterMissing
        exp_alerts:
          - exp_labels: {severity: warning, job: gpus, instance: "n1:9400", slurm_node: n1}
            exp_annotations: {summary: No GPU exporter responds on n1. Run `otelproc doctor`.}
