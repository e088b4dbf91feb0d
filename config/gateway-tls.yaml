# A gateway that receives OTLP from Collectors on the nodes, with mutual TLS. It accepts only clients whose
# certificate is signed by the CA in client_ca_file.
extensions:
  bearertokenauth/backend:
    filename: /etc/otelproc/backend.token

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: "0.0.0.0:4317"
        tls:
          cert_file: /etc/otelproc/server.pem
          key_file: /etc/otelproc/server.key
          client_ca_file: /etc/otelproc/ca.pem

processors:
  slurm:
    metadata_source: slurmctld
  gpu:
  usage:
  health:

exporters:
  otlp:
    endpoint: backend.example.org:4317
    auth: {authenticator: bearertokenauth/backend}

service:
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [slurm, gpu, usage, health]
      exporters: [otlp]
