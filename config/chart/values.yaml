# The prefix of every object's name, instead of the release name.
fullnameOverride: ""

image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: inferlane
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:... It overrides the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Watch only this namespace, with Roles in place of ClusterRoles. Empty means all namespaces.
watchNamespace: ""

router:
  replicas: 2
  # The content of the config file. An edit reaches the running routers without a restart.
  config: {}
  # A Secret to mount at /etc/inferlane/keys, for config.auth.apiKeysFile.
  apiKeysSecret: ""
  # A kubernetes.io/tls Secret. With one, the router serves HTTPS.
  tlsSecret: ""
  # ExternalModelProviders and HTTPS listeners need this. With false, the router reads no Secret.
  readSecrets: true
  # Where it may read them. Empty means watchNamespace, else the release's namespace. "*" is all.
  # RBAC cannot select by label or type, so this covers every Secret there.
  secretNamespaces: []
  # Up to 20 series for each engine pod on each replica. Turn it off for a large fleet.
  podMetrics: true
  drain:
    # After SIGTERM, new requests are served while the pod is taken out of the Service.
    delaySeconds: 5
    # Then open streams get this long to finish.
    timeoutSeconds: 300
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  # Serve Gateways. Their CRDs are not part of this chart.
  gatewayApi:
    enabled: false
    # Also serve HTTPRoutes to InferencePools.
    inferenceExtension: false
    # Empty means Kthena's, volcano.sh/kthena-router.
    controllerName: ""
    # The ports of your listeners, which the Service also exposes. 8080 is always included.
    ports: []
    # What Gateways report as their addresses. Empty means the Service's DNS name.
    addresses: []
  # An HTTPRoute to the router's Service, for a Gateway of another implementation.
  httpRoute:
    enabled: false
    parentRefs: []
    hostnames: []
    # The timeout of a whole response, streams included. 0s is no limit.
    timeout: 0s
    annotations: {}
  # An Ingress to the router's Service, with the annotations that streams need on ingress-nginx.
  ingress:
    enabled: false
    className: ""
    # Empty means any host.
    hosts: []
    # A kubernetes.io/tls Secret for those hosts.
    tlsSecret: ""
    annotations: {}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    targetCPUUtilizationPercentage: 70
  # A router uses at most one core. The memory limit includes --body-memory-budget.
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  extraArgs: []
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # Empty means over nodes and zones, where possible. An entry needs only its topologyKey: by default
  # it has a maxSkew of 1, ScheduleAnyway, and a labelSelector for these pods.
  topologySpreadConstraints: []
  # Merged over the defaults, which meet the restricted Pod Security Standard. "" removes a field.
  podSecurityContext: {}
  securityContext: {}
  serviceAccount:
    annotations: {}

# Runs ModelServings and AdvancedStatefulSets, and loads ModelAdapters. Routing does not need it.
controller:
  enabled: false
  replicas: 2
  webhook:
    # Rejects invalid objects of every kind on admission. It generates its own certificate.
    enabled: false
    failurePolicy: Fail
    # Also counts whole groups and role replicas when a pod is evicted, for evictionStrategy.
    evictions: false
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  extraArgs: []
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  topologySpreadConstraints: []
  podSecurityContext: {}
  securityContext: {}
  serviceAccount:
    annotations: {}

# Router replicas share rate limits, dispatches and load through Valkey. Without it, each has only
# local state.
valkey:
  # Whether to deploy the bundled Valkey. It is never deployed if `host` is set. With auto it is
  # deployed unless `tls`, `passwordSecret` or a REDIS_ variable in router.env indicates an external
  # server.
  enabled: auto
  # An external Valkey or Redis server.
  host: ""
  port: 6379
  tls: false
  # For the bundled Valkey, empty means a generated Secret with a random password.
  passwordSecret:
    name: ""
    key: password
  # The remaining values apply only to the bundled Valkey.
  image: valkey/valkey:9.0-alpine
  # At most 75% of the memory limit. It never evicts quota, and keeps 1,024 stored responses per MB.
  maxMemory: 128mb
  # The volume that stores quota usage. `helm uninstall` keeps the claim.
  persistence:
    # With false it is an emptyDir, and only running routers can restore what a deleted pod held.
    enabled: true
    # Empty means the cluster's default.
    storageClass: ""
    # Empty means four times maxMemory, rounded up to whole Gi, or the existing claim's size.
    size: ""
    # An existing PersistentVolumeClaim to use instead of creating one.
    existingClaim: ""
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 256Mi}
  podSecurityContext: {}
  securityContext: {}
  # Empty means the router's.
  nodeSelector: {}
  tolerations: []

# For the routers and the controller. The bundled Valkey always has a policy.
networkPolicy:
  enabled: false
  # Who may send requests, as the `from` of a rule. Empty means anyone.
  clients: []
  # Who may read metrics. Empty means any pod of the cluster, but see protectMetrics.
  scrapers: []
  # With authentication on, the routers' metrics name tenants. Then only `scrapers` may read them, even if
  # `enabled` is false, and empty means the namespace monitoring and a Prometheus in the release's.
  protectMetrics: true
  # Empty allows all egress. Otherwise egress is limited to DNS, the pods of the watched namespaces,
  # Valkey, and these rules, which must include the API server.
  egress: []

# Needs the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
