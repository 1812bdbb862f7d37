# One quantized model with two LoRA adapters. A request picks one by name: `"model": "sql"` over HTTP, or
# `adapter="sql"` in Python. Requests for different adapters share a batch, and editing the list restarts nothing.
apiVersion: blockswarm.io/v1alpha1
kind: ModelSwarm
metadata:
  name: qwen
spec:
  model:
    name: Qwen/Qwen2.5-32B-Instruct
  quantization: {type: nf4}
  adapters:
    - {name: sql, source: your-org/sql-lora} # a hub id
    - {name: support, source: /adapters/support} # a folder that PEFT saved
  servers:
    replicas: 2
    template:
      spec:
        volumes:
          - name: adapters
            persistentVolumeClaim: {claimName: adapters, readOnly: true}
        containers:
          - name: server
            volumeMounts:
              - {name: adapters, mountPath: /adapters, readOnly: true}
