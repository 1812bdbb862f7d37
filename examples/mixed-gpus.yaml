# A 70B model on the GPUs that happen to be free: two large cards, and six small spot ones. The operator gives each pod
# the blocks that its memory and its measured speed suit, and moves them as spot nodes come and go.
#   kubectl create secret generic hf --from-literal=token=YOUR_HUB_TOKEN
#   kubectl apply -f examples/mixed-gpus.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weights
spec:
  accessModes: [ReadWriteMany] # name a storage class that offers it, if the default does not
  resources:
    requests: {storage: 200Gi}
---
apiVersion: blockswarm.io/v1alpha1
kind: ModelSwarm
metadata:
  name: llama
spec:
  model:
    name: meta-llama/Llama-3.3-70B-Instruct
    tokenSecretRef: {name: hf, key: token}
  maxContext: 16384
  quantization: {type: int8}
  cache: {claimName: weights}
  servers:
    replicas: 2
    template:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
        containers:
          - name: server
            resources:
              requests: {cpu: "4", memory: 24Gi}
  extraPools:
    - name: spot
      replicas: 6
      template:
        spec:
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
          tolerations:
            - {key: spot, operator: Exists}
          containers:
            - name: server
              resources:
                requests: {cpu: "2", memory: 12Gi}
