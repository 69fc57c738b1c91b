# Four engines, each with a disk of its own for the weights, behind the router. Change the image,
# and each pod in turn leaves rotation, finishes its streams and restarts on the same node and GPU.
apiVersion: workload.fluid.io/v1alpha1
kind: AdvancedStatefulSet
metadata:
  name: qwen-warm
spec:
  replicas: 4
  podManagementPolicy: Parallel
  drainSeconds: 60 # Longer than your longest stream.
  selector:
    matchLabels: {app: qwen-warm}
  updateStrategy:
    rollingUpdate:
      podUpdatePolicy: InPlaceIfPossible
      maxUnavailable: 1
  template:
    metadata:
      labels: {app: qwen-warm}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.11.0
          args: [--model=Qwen/Qwen3-8B, --download-dir=/weights]
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: weights, mountPath: /weights}
  volumeClaimTemplates:
    - metadata:
        name: weights
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: Delete
    whenScaled: Retain
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelServer
metadata:
  name: qwen-warm
spec:
  model: Qwen/Qwen3-8B
  inferenceEngine: vLLM
  workloadSelector:
    matchLabels: {app: qwen-warm}
  workloadPort: {port: 8000}
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelRoute
metadata:
  name: qwen-warm
spec:
  modelName: qwen-warm
  rules:
    - targetModels:
        - modelServerName: qwen-warm
