apiVersion: 1
providers:
  - name: p2p-vllm
    type: file
    options:
      path: /etc/grafana/p2p-dashboards
