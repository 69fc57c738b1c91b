# Clients ask for "qwen". Requests go to the Ready pods labelled app=qwen.
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelRoute
metadata:
  name: qwen
spec:
  modelName: qwen
  rules:
    - targetModels:
        - modelServerName: qwen
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelServer
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B # the name that the engines know
  inferenceEngine: vLLM
  workloadSelector:
    matchLabels:
      app: qwen
  workloadPort:
    port: 8000
