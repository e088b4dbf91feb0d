# Install this file as /etc/otelproc/policy.yaml, and test it with `otelproc enforce --dry-run`.
rules:
  idle:
    type: idle
    warn_after: 1h
    # With a grace period, the rule cancels a job that stays idle after its warning.
    # grace_period: 1h
  unused-gpus:
    type: partial_use
    warn_after: 2h
  low-utilization:
    type: low_utilization
    warn_after: 4h
    utilization_below: 0.15

exempt:
  users: [root]
  reservations: ["*"]

max_cancellations: 5

# The service's sandbox does not let sendmail write to its queue, so mail is sent to the local SMTP server.
mail:
  smtp: {host: localhost, port: 25}
  # sender: hpc-support@example.org
  # default_domain: example.org
