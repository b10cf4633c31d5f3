global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: sluicegate
    static_configs:
      - targets: ["sluicegate:8000"]
