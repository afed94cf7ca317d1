apiVersion: 1
datasources:
  - name: p2p-vllm Prometheus
    uid: p2p-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # The scrape interval in prometheus.yml, from which Grafana takes the window of a rate.
      timeInterval: 5s
