# One set of pods serves a base model and two adapters. An adapter's name reaches the engine as it is.
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelRoute
metadata:
  name: llama
spec:
  modelName: llama
  loraAdapters: [sql-expert, support-tone]
  rules:
    - targetModels:
        - modelServerName: llama
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelServer
metadata:
  name: llama
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  inferenceEngine: vLLM
  workloadSelector:
    matchLabels:
      app: llama
  workloadPort:
    port: 8000
---
# `inferlane controller` keeps these loaded. Start vLLM with --enable-lora, and with
# VLLM_ALLOW_RUNTIME_LORA_UPDATING=True in its environment.
apiVersion: inferlane.local/v1alpha1
kind: ModelAdapter
metadata:
  name: sql-expert
spec:
  modelServerName: llama
  adapterName: sql-expert
  source: /adapters/sql-expert
---
apiVersion: inferlane.local/v1alpha1
kind: ModelAdapter
metadata:
  name: support-tone
spec:
  modelServerName: llama
  adapterName: support-tone
  source: /adapters/support-tone
  replicas: 2
