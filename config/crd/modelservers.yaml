---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelservers.networking.serving.volcano.sh
spec:
  group: networking.serving.volcano.sh
  names:
    kind: ModelServer
    listKind: ModelServerList
    plural: modelservers
    singular: modelserver
    categories:
    - inferlane
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Ready-Pods
      type: integer
      jsonPath: .status.readyReplicas
    - name: Matched
      type: integer
      jsonPath: .status.matchedReplicas
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Engine
      type: string
      jsonPath: .spec.inferenceEngine
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: 'A set of engines that serve one model: pods that it selects,
          or endpoints that it lists.'
        type: object
        required:
        - spec
        properties:
          apiVersion:
            description: networking.serving.volcano.sh/v1alpha1.
            type: string
          kind:
            description: ModelServer.
            type: string
          metadata:
            type: object
          spec:
            description: 'A set of engines that serve one model: pods that it selects,
              or endpoints that it lists.'
            properties:
              model:
                description: The model's name in the engines. It replaces `model`
                  in the request.
                maxLength: 256
                type: string
              inferenceEngine:
                description: Determines how adapters are named, and how prefill and
                  decode pods are paired.
                enum:
                - vLLM
                - SGLang
                type: string
              workloadSelector:
                description: Selects pods in the server's namespace.
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: The labels that a pod must all have. Required, unless
                      the server lists endpoints.
                    type: object
                  pdGroup:
                    description: Splits the pods into prefill and decode roles, which
                      pair up within a group.
                    properties:
                      groupKey:
                        description: The label whose value names a pod's group.
                        type: string
                      prefillLabels:
                        additionalProperties:
                          type: string
                        description: The labels that a prefill pod has.
                        type: object
                      decodeLabels:
                        additionalProperties:
                          type: string
                        description: The labels that a decode pod has. A pod that
                          matches both roles is a decode pod.
                        type: object
                    required:
                    - groupKey
                    - prefillLabels
                    - decodeLabels
                    type: object
                type: object
              endpoints:
                description: Static engine addresses, instead of workloadSelector.matchLabels.
                items:
                  description: An engine specified by address. It is ready while it
                    responds to the router's probes.
                  properties:
                    name:
                      description: Unique within `endpoints`. Status, logs and metrics
                        show it as <server>:<name>.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    address:
                      description: An IP address or a DNS name.
                      maxLength: 253
                      minLength: 1
                      type: string
                    port:
                      description: Defaults to workloadPort.port.
                      format: int32
                      maximum: 65535
                      minimum: 1
                      type: integer
                    labels:
                      additionalProperties:
                        type: string
                      description: The labels that determine the endpoint's role and
                        group, with a pdGroup.
                      type: object
                  required:
                  - name
                  - address
                  type: object
                maxItems: 1024
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              workloadPort:
                description: Where each engine listens.
                properties:
                  port:
                    description: The port of the engine's HTTP API.
                    format: int32
                    maximum: 65535
                    minimum: 1
                    type: integer
                  protocol:
                    default: http
                    description: With https, the connection to the engine is encrypted.
                    enum:
                    - http
                    - https
                    type: string
                required:
                - port
                type: object
              trafficPolicy:
                description: How requests are sent to the server's engines.
                properties:
                  timeout:
                    description: The timeout of each attempt, until a stream's first
                      token or a non-streaming response.
                    pattern: ^\+?(0|(([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$
                    type: string
                  retry:
                    description: By default a request is retried twice, with no delay.
                    properties:
                      attempts:
                        default: 0
                        description: The maximum number of retries after the first
                          attempt.
                        format: int32
                        minimum: 0
                        type: integer
                      retryInterval:
                        default: 100ms
                        description: The delay before each retry.
                        pattern: ^\+?(0|(([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$
                        type: string
                    type: object
                  sessionSticky:
                    description: Keeps the requests of a session on one pod, or on
                      one prefill/decode pair.
                    properties:
                      sources:
                        description: The first non-empty source gives the key. A request
                          without a key is scheduled as usual.
                        items:
                          description: A part of the request that may contain the
                            session key.
                          properties:
                            type:
                              description: A JWTClaim is read only from a token that
                                the router has verified.
                              enum:
                              - Header
                              - Query
                              - Cookie
                              - JWTClaim
                              type: string
                            name:
                              description: The name of the header (case-insensitive),
                                query parameter, cookie or claim.
                              minLength: 1
                              type: string
                          required:
                          - type
                          - name
                          type: object
                        maxItems: 16
                        minItems: 1
                        type: array
                      sessionAffinitySeconds:
                        default: 300
                        description: How long a session stays bound after its last
                          request.
                        format: int32
                        minimum: 1
                        type: integer
                    required:
                    - sources
                    type: object
                  connectionPool:
                    description: A dedicated connection pool for the server, with
                      these limits in each router replica.
                    properties:
                      maxIdleConnections:
                        default: 100
                        description: The maximum number of idle connections over all
                          pods. 0 means no limit.
                        format: int32
                        minimum: 0
                        type: integer
                      maxIdleConnectionsPerHost:
                        default: 64
                        description: The maximum number of idle connections per pod.
                          0 means 2.
                        format: int32
                        minimum: 0
                        type: integer
                      maxConnectionsPerHost:
                        default: 0
                        description: The maximum number of connections per pod. Further
                          requests wait. 0 means no limit.
                        format: int32
                        minimum: 0
                        type: integer
                      idleTimeout:
                        description: 'How long an idle connection is kept: by default
                          4s, as engines close it after 5s. 0 means

                          until the engine closes it.'
                        pattern: ^\+?(0|(([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$
                        type: string
                    type: object
                type: object
              kvConnector:
                description: How a prefill pod transfers its KV cache to a decode
                  pod.
                properties:
                  type:
                    default: http
                    description: With http and lmcache the engines share a store.
                      With the others they transfer directly.
                    enum:
                    - http
                    - lmcache
                    - nixl
                    - mooncake
                    type: string
                type: object
            required:
            - inferenceEngine
            type: object
            x-kubernetes-validations:
            - fieldPath: .workloadSelector
              message: must not be empty, unless endpoints lists the engines
              rule: (has(self.endpoints) && size(self.endpoints) > 0) || has(self.workloadSelector)
            - fieldPath: .endpoints
              message: cannot be used together with workloadSelector.matchLabels
              rule: '!(has(self.endpoints) && size(self.endpoints) > 0) || !has(self.workloadSelector)
                || !has(self.workloadSelector.matchLabels) || size(self.workloadSelector.matchLabels)
                == 0'
            - fieldPath: .workloadPort
              message: is required, unless every one of endpoints has a port
              rule: has(self.workloadPort) || ((has(self.endpoints) && size(self.endpoints)
                > 0) && self.endpoints.all(e, has(e.port)))
          status:
            description: The observed state of the server's engines.
            properties:
              observedGeneration:
                description: The generation that this status was computed from.
                format: int64
                type: integer
              conditions:
                description: The latest condition of each type.
                items:
                  description: One aspect of an object's state, as metav1.Condition.
                  properties:
                    type:
                      description: The condition type, such as Ready.
                      maxLength: 316
                      type: string
                    status:
                      description: The status of the condition.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: A machine-readable CamelCase identifier for the
                        cause.
                      maxLength: 1024
                      type: string
                    message:
                      description: A human-readable description of the cause.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: The generation that this condition was computed
                        from.
                      format: int64
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              matchedReplicas:
                description: The number of endpoints, or of selected pods that are
                  not Succeeded or Failed.
                format: int32
                type: integer
              readyReplicas:
                description: The number of matched engines that the router sends requests
                  to.
                format: int32
                type: integer
              prefill:
                description: The pod counts of one role, with a pdGroup.
                properties:
                  matchedReplicas:
                    description: The number of pods that have the role's labels.
                    format: int32
                    type: integer
                  readyReplicas:
                    description: The number of matched pods that are ready.
                    format: int32
                    type: integer
                required: &id001
                - matchedReplicas
                - readyReplicas
                type: object
              decode:
                description: The pod counts of one role, with a pdGroup.
                properties:
                  matchedReplicas:
                    description: The number of pods that have the role's labels.
                    format: int32
                    type: integer
                  readyReplicas:
                    description: The number of matched pods that are ready.
                    format: int32
                    type: integer
                required: *id001
                type: object
              readyGroups:
                description: The number of groups with both a ready prefill pod and
                  a ready decode pod.
                format: int32
                type: integer
            type: object
