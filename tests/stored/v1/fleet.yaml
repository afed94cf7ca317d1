name: stored
model: tiny
min_replicas: 1
max_replicas: 1
