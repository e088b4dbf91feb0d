"""Health operations that run without the service: local checks, remediation and support bundles."""
