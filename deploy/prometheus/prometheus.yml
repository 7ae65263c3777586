# Paths are relative to this file. To be told of alerts, add your Alertmanager under `alerting`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [headrace-alerts.yml]

scrape_configs:
  - job_name: headrace
    authorization: {credentials_file: headrace-key}
    file_sd_configs:
      - files: [headrace-targets.yml]
