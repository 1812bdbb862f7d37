apiVersion: v2
name: blockswarm
description: An operator that runs a language model that no single GPU holds on whatever GPUs a cluster has.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, gpu]
