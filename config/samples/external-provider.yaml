# Clients ask for "assistant". The ModelServer "qwen" takes 99% of the requests, and a hosted API
# takes the rest. While qwen has no ready pod, the hosted API takes them all.
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelRoute
metadata:
  name: assistant
spec:
  modelName: assistant
  rules:
    - targetModels:
        - modelServerName: qwen
          weight: 99
        - externalModelProviderName: openai
          weight: 1
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ExternalModelProvider
metadata:
  name: openai
spec:
  providerType: OpenAI
  baseURL: https://api.openai.com/v1
  model: gpt-4o-mini
  auth:
    secretRef:
      name: openai
      key: api-key
---
apiVersion: v1
kind: Secret
metadata:
  name: openai
  labels:
    networking.serving.volcano.sh/external-model-provider-credential: "true"
stringData:
  api-key: replace-me
