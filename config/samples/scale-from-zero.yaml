# KEDA scales the Deployment "phi", whose pods have the label app=phi, from zero to as many pods as
# the routers ask for. Requests wait up to five minutes for the first. Needs KEDA, and a Prometheus
# that scrapes every router. See docs/scaling.md.
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelRoute
metadata:
  name: phi
spec:
  modelName: phi
  rules:
    - targetModels:
        - modelServerName: phi
---
apiVersion: networking.serving.volcano.sh/v1alpha1
kind: ModelServer
metadata:
  name: phi
  annotations:
    inferlane/hold-timeout: 5m # a scrape, a poll by KEDA, and the engine's start
spec:
  model: microsoft/phi-4
  inferenceEngine: vLLM
  workloadSelector:
    matchLabels:
      app: phi
  workloadPort:
    port: 8000
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: phi
spec:
  scaleTargetRef:
    name: phi # for a ModelServing, add its apiVersion and kind
  minReplicaCount: 0 # or the pods that must always be there
  maxReplicaCount: 16
  pollingInterval: 5
  cooldownPeriod: 600
  initialCooldownPeriod: 600 # Otherwise idle pods go as soon as this is applied.
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # The label is the ModelServer's namespace and name. A router scraped twice counts once.
        # Under a pdGroup, select a role as well.
        query: sum(max by (instance) (inferlane_required_replicas{model_server="default/phi"}))
        threshold: "1" # 0.8 gives a quarter more pods
        ignoreNullValues: "false" # No series means unknown, and must not be read as 0.
