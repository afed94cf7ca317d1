# prometheus --config.file=monitoring/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: p2p
    static_configs:
      # Each fleet, and rank 0 of each ring. It reports for all of its stages.
      - targets: ["127.0.0.1:8000"]
