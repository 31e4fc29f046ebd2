global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: siamfast
    static_configs:
      - targets: ["siamfast:9090"]
