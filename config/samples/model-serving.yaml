# One group of 2 prefill and 4 decode engines, with the route and server that put it behind the
# router. Change an image, and each role rolls one replica at a time while the rest keep serving.
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: qwen-split
spec:
  replicas: 1
  # The default is volcano, which schedules each group as a gang and needs Volcano installed.
  schedulerName: default-scheduler
  rolloutStrategy:
    type: RoleRollingUpdate
  template:
    drainSeconds: 60
    roles:
      - name: prefill
        replicas: 2
        maxUnavailable: 1
        workerReplicas: 0
        entryTemplate: &engine
          spec:
            containers:
              - name: vllm
                image: vllm/vllm-openai:v0.11.0
                args:
                  - --model=Qwen/Qwen3-8B
                  - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_both"}'
                env:
                  - name: VLLM_NIXL_SIDE_CHANNEL_HOST
                    valueFrom: {fieldRef: {fieldPath: status.podIP}}
                readinessProbe:
                  httpGet: {path: /health, port: 8000}
                resources:
                  limits: {nvidia.com/gpu: 1}
      - name: decode
        replicas: 4
        maxUnavailable: 25%
        workerReplicas: 0
        entryTemplate: *engine
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelServer
metadata:
  name: qwen-split
spec:
  model: Qwen/Qwen3-8B
  inferenceEngine: vLLM
  workloadSelector:
    matchLabels:
      modelserving.volcano.sh/name: qwen-split
      modelserving.volcano.sh/entry: "true"
    pdGroup:
      groupKey: modelserving.volcano.sh/group-name
      prefillLabels: {modelserving.volcano.sh/role: prefill}
      decodeLabels: {modelserving.volcano.sh/role: decode}
  workloadPort: {port: 8000}
  kvConnector: {type: nixl}
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelRoute
metadata:
  name: qwen-split
spec:
  modelName: qwen-split
  rules:
    - targetModels:
        - modelServerName: qwen-split
