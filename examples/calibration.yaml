# A 32B model, quantized once to int4 with GPTQ and then served. A Job calibrates it a block at a time, on one GPU,
# and writes the checkpoint to the claim `weights`, which many pods must be able to write to.
#   kubectl wait modelswarm/qwen --for=condition=Calibrated --timeout=6h
apiVersion: blockswarm.io/v1alpha1
kind: ModelSwarm
metadata:
  name: qwen
spec:
  model:
    name: Qwen/Qwen2.5-32B-Instruct
  quantization:
    type: int4
    calibration:
      dataset: HuggingFaceH4/ultrachat_200k # or a file or a folder, such as /cache/data/chats.jsonl
      split: train_sft
      samples: 512
      sequenceLength: 2048
      dataloaderWorkers: 4
      template:
        spec:
          containers:
            - name: calibrate
              resources:
                limits: {memory: 24Gi}
                requests: {cpu: "4", ephemeral-storage: 16Gi} # activations past a quarter of the memory go to disk
  cache: {claimName: weights}
  servers:
    replicas: 2
