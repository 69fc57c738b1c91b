# Engines named by address, for use without Kubernetes:
#   inferlane simulate --port 8001 --model small &
#   inferlane simulate --port 8002 --model small &
#   inferlane serve --manifests config/samples/no-cluster.yaml
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelRoute
metadata:
  name: local
spec:
  modelName: local
  rules:
    - targetModels:
        - modelServerName: local
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelServer
metadata:
  name: local
spec:
  model: small
  inferenceEngine: vLLM
  endpoints:
    - {name: first, address: 127.0.0.1, port: 8001}
    - {name: second, address: 127.0.0.1, port: 8002}
