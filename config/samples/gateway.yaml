# For a router with --enable-gateway-api and --enable-gateway-api-inference-extension.
# Clients use https://llm.example.com:8443/llama/v1.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: kthena-router
  listeners:
    - name: https
      protocol: HTTPS
      port: 8443
      hostname: llm.example.com
      tls:
        certificateRefs: [{name: llm-tls}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: llama
spec:
  parentRefs: [{name: inference}]
  rules:
    - matches:
        - path: {type: PathPrefix, value: /llama}
      filters:
        - type: URLRewrite
          urlRewrite:
            path: {type: ReplacePrefixMatch, replacePrefixMatch: /}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: llama}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: llama
spec:
  selector:
    matchLabels: {app: llama}
  targetPorts: [{number: 8000}]
