global:
  scrape_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: rategate
    static_configs:
      - targets: ["rategate:9464"]
