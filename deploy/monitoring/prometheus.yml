# Scrapes one Flint. docs/monitoring.md has the commands that write the files named here.
# Their paths are relative to this file.
#
# There are three jobs because, with TLS, the three kinds of service have different certificates.
# The rules and the dashboard see one job, "flint", and need the labels "fleet" and "service_role",
# which flint-targets.json gives.
#
# With TLS between services, remove "#tls " from the lines that have it.
# With TLS for the API, remove "#api-tls ". After "flint up --tls", remove both.

global:
  scrape_interval: 15s
  evaluation_interval: 15s
  # external_labels:
  #   flint_docs: https://wiki.example.com/flint  # Where alerts' links find monitoring.md

rule_files: [alerts.yml]

# alerting:
#   alertmanagers:
#     - static_configs: [{targets: ["localhost:9093"]}]

scrape_configs:
  - job_name: flint-storage
    authorization: {credentials_file: flint-metrics-token}
    file_sd_configs: [{files: [flint-targets.json]}]
    relabel_configs:
      - {source_labels: [service_role], regex: safekeeper|pageserver, action: keep}
      - {target_label: job, replacement: flint}
    #tls scheme: https
    #tls tls_config: {ca_file: flint-services-ca.crt, server_name: flint}

  - job_name: flint-agents-and-routers
    authorization: {credentials_file: flint-metrics-token}
    file_sd_configs: [{files: [flint-targets.json]}]
    relabel_configs:
      - {source_labels: [service_role], regex: agent|router, action: keep}
      - {target_label: job, replacement: flint}
    #tls scheme: https
    #tls tls_config: {ca_file: flint-agents-ca.crt, server_name: flint-agent}

  - job_name: flint-controllers
    authorization: {credentials_file: flint-metrics-token}
    file_sd_configs: [{files: [flint-targets.json]}]
    relabel_configs:
      - {source_labels: [service_role], regex: controller, action: keep}
      - {target_label: job, replacement: flint}
    #api-tls scheme: https
    #api-tls tls_config: {ca_file: flint-api-ca.crt}
