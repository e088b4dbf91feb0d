# Prometheus recording rules. List this file under rule_files. The cgroup series of the `node` receiver have no
# `username`, so the label proxy hides them. These rules record copies that have it, for the Job dashboard.
groups:
  - name: job-owners
    interval: 30s
    rules:
      - record: job_node:slurm_gpu_allocation:group
        expr: group by (slurm_cluster, slurm_node, job_id, username) (slurm_gpu_allocation)
      # A cgroup series can lack `slurm_cluster`. It then gets an owner only if a single cluster matches.
      - record: job_node:slurm_gpu_allocation:unique
        expr: |
          job_node:slurm_gpu_allocation:group
          and on (slurm_node, job_id) count by (slurm_node, job_id) (job_node:slurm_gpu_allocation:group) == 1
      - record: job_node:slurm_job_cpu_seconds:irate5m
        expr: |
          max by (slurm_cluster, slurm_node, job_id) (irate(slurm_job_cpu_seconds_total{slurm_cluster!=""}[5m]))
          * on (slurm_cluster, slurm_node, job_id) group_right () job_node:slurm_gpu_allocation:group
          or
          max by (slurm_node, job_id) (irate(slurm_job_cpu_seconds_total{slurm_cluster=""}[5m]))
          * on (slurm_node, job_id) group_right () job_node:slurm_gpu_allocation:unique
      - record: job_node:slurm_job_memory_used_bytes:max
        expr: |
          max by (slurm_cluster, slurm_node, job_id) (slurm_job_memory_used_bytes{slurm_cluster!=""})
          * on (slurm_cluster, slurm_node, job_id) group_right () job_node:slurm_gpu_allocation:group
          or
          max by (slurm_node, job_id) (slurm_job_memory_used_bytes{slurm_cluster=""})
          * on (slurm_node, job_id) group_right () job_node:slurm_gpu_allocation:unique
      - record: job_node:slurm_job_memory_limit_bytes:max
        expr: |
          max by (slurm_cluster, slurm_node, job_id) (slurm_job_memory_limit_bytes{slurm_cluster!=""})
          * on (slurm_cluster, slurm_node, job_id) group_right () job_node:slurm_gpu_allocation:group
          or
          max by (slurm_node, job_id) (slurm_job_memory_limit_bytes{slurm_cluster=""})
          * on (slurm_node, job_id) group_right () job_node:slurm_gpu_allocation:unique
