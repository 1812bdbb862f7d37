# Adds servers while calls queue up, through the swarm's scale subresource. It needs KEDA, and a Prometheus that scrapes
# the operator (the chart's monitoring.podMonitor). The manifest leaves `servers.replicas` to the autoscaler.
apiVersion: blockswarm.io/v1alpha1
kind: ModelSwarm
metadata:
  name: elastic
spec:
  model:
    name: Qwen/Qwen2.5-32B-Instruct
  quantization: {type: int8}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: elastic
spec:
  scaleTargetRef: {apiVersion: blockswarm.io/v1alpha1, kind: ModelSwarm, name: elastic}
  minReplicaCount: 3 # enough to hold the model
  maxReplicaCount: 12
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 900} # a server takes minutes to load
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: max(avg_over_time(blockswarm_swarm_queued_calls{namespace="default", swarm="elastic"}[2m]))
        threshold: "8" # waiting calls for each server
    # Enough servers leave no queue, so this keeps them for as long as the load lasts.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: >-
          max(avg_over_time(blockswarm_swarm_tokens_per_second{namespace="default", swarm="elastic"}[2m])
          / (blockswarm_swarm_capacity_tokens_per_second > 0) * blockswarm_swarm_servers)
        threshold: "0.7" # the share of the capacity that is in use
