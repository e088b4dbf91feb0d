# Prometheus alerting rules. List this file under rule_files. The group `otelproc` requires Prometheus to scrape
# otelproc's status server, localhost:9465 by default.
groups:
  - name: gpu-use
    rules:
      - alert: GpuAllocationIdle
        # `make generated` writes this rule. As in `otelproc jobs --idle`, each of the job's nodes must have
        # been observed to be idle. Heterogeneous jobs are excluded, since their components have separate IDs.
        expr: |
          min by (slurm_cluster, job_id, username, account) (last_over_time(slurm_job_idle_duration_seconds{het_job_id=""}[90s])) >= 1800
          and on (slurm_cluster, job_id) (
            count_values by (slurm_cluster, job_id) ("num_nodes", count by (slurm_cluster, job_id) (
              group by (slurm_cluster, job_id, slurm_node) (last_over_time(slurm_job_idle_duration_seconds{het_job_id=""}[90s]))
            ))
            and on (slurm_cluster, job_id, num_nodes) slurm_gpu_allocation
          )
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.username }} has not used its GPUs for 30 minutes.
      - alert: GpuBusyWithNoJob
        expr: |
          max by (slurm_cluster, slurm_node, gpu, slice) (slurm_gpu_utilization_ratio{gpu_state!="unknown"}) > 0.1
          unless on (slurm_cluster, slurm_node, gpu, slice) slurm_gpu_allocation
          unless on (slurm_cluster, slurm_node) slurm_gpu_allocation{slurm_index!=""}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.slurm_node }} is active, but is not allocated to a job.
  - name: gpu-health
    rules:
      - alert: GpuHealthCritical
        expr: max by (slurm_cluster, slurm_node, gpu, slice, check) (slurm_gpu_health == 2)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.slurm_node }} fails the check {{ $labels.check }}. `otelproc check` lists the affected jobs."
      - alert: GpuHealthWarning
        expr: max by (slurm_cluster, slurm_node, gpu, slice, check) (slurm_gpu_health == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.slurm_node }} has a warning from the check {{ $labels.check }}."
      - alert: GpuExporterMissing
        # The check `silent` covers the nodes that have sent samples before.
        expr: up{job="gpus", slurm_node!=""} == 0 unless on (slurm_node) slurm_gpu_health
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No GPU exporter responds on {{ $labels.slurm_node }}. Run `otelproc doctor`.
  - name: otelproc
    rules:
      - alert: OtelprocCoverageFalling
        expr: otelproc_attribution_coverage_ratio < 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of GPU samples have an unknown job. Run `otelproc doctor`.
      - alert: OtelprocQueueFilling
        expr: |
          otelproc_queue_bytes / otelproc_queue_capacity_bytes > 0.5
          or predict_linear(otelproc_queue_bytes[30m], 4 * 3600) / otelproc_queue_capacity_bytes > 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The queue {{ $labels.queue }} is half full, or will be full within four hours.
      - alert: OtelprocDroppingPoints
        # A counter series is created by its first dropped point, which `increase` alone would miss.
        # The excluded reasons do not indicate data loss.
        expr: |
          sum by (instance, component, reason) (
            increase(otelproc_dropped_points_total{reason!~"filtered|superseded_marker|not_newer"}[15m]) > 0
            or (otelproc_dropped_points_total{reason!~"filtered|superseded_marker|not_newer"} > 0
              unless otelproc_dropped_points_total offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} is dropping points ({{ $labels.reason }}). Run `otelproc doctor`."
      - alert: OtelprocRefusedPointsKept
        expr: otelproc_refused_points > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The backend of {{ $labels.queue }} has refused points. Fix the cause and run `otelproc resend`.
