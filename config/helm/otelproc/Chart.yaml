apiVersion: v2
name: otelproc
description: Adds Slurm job attributes to GPU metrics
version: 0.1.0
appVersion: 0.1.0
