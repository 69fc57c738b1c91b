# Requests with "X-Track: canary" go to the new version, as does a tenth of the rest.
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelRoute
metadata:
  name: chat
spec:
  modelName: chat
  rules:
    - name: opted-in
      modelMatch:
        headers:
          x-track:
            exact: canary
      targetModels:
        - modelServerName: chat-canary
    - name: everyone
      targetModels:
        - modelServerName: chat-stable
          weight: 90
        - modelServerName: chat-canary
          weight: 10
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelServer
metadata:
  name: chat-stable
spec:
  model: Qwen/Qwen2.5-7B-Instruct
  inferenceEngine: vLLM
  workloadSelector:
    matchLabels:
      app: chat
      track: stable
  workloadPort:
    port: 8000
  trafficPolicy:
    timeout: 2m
    retry:
      attempts: 2
      retryInterval: 100ms
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelServer
metadata:
  name: chat-canary
spec:
  model: Qwen/Qwen3-8B
  inferenceEngine: SGLang
  workloadSelector:
    matchLabels:
      app: chat
      track: canary
  workloadPort:
    port: 30000
