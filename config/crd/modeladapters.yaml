---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modeladapters.inferlane.local
spec:
  group: inferlane.local
  names:
    kind: ModelAdapter
    listKind: ModelAdapterList
    plural: modeladapters
    singular: modeladapter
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
    - name: Adapter
      type: string
      jsonPath: .spec.adapterName
    - name: Server
      type: string
      jsonPath: .spec.modelServerName
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Loaded
      type: integer
      jsonPath: .status.readyReplicas
    - name: Desired
      type: integer
      jsonPath: .status.desiredReplicas
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Source
      type: string
      jsonPath: .spec.source
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A LoRA adapter that `inferlane controller` keeps loaded on the
          pods of a ModelServer.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            description: inferlane.local/v1alpha1.
            type: string
          kind:
            description: ModelAdapter.
            type: string
          metadata:
            type: object
          spec:
            description: A LoRA adapter that `inferlane controller` keeps loaded on
              the pods of a ModelServer.
            properties:
              modelServerName:
                description: A ModelServer in this namespace that selects pods. It
                  cannot be changed.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
              adapterName:
                description: The adapter's name in the engines and in a route's loraAdapters.
                  It cannot be changed.
                maxLength: 256
                pattern: ^\S+$
                type: string
              source:
                description: A directory in the engines' containers, or a Hugging
                  Face repository ID.
                maxLength: 1024
                pattern: ^\S(.*\S)?$
                type: string
              replicas:
                description: 'The number of pods that load it, by default all. With
                  a pdGroup, the number of prefill/decode

                  pairs.'
                format: int32
                minimum: 1
                type: integer
            required:
            - modelServerName
            - adapterName
            - source
            type: object
            x-kubernetes-validations:
            - fieldPath: .modelServerName
              message: cannot be changed; create another ModelAdapter, and delete
                this one
              rule: self.modelServerName == oldSelf.modelServerName
            - fieldPath: .adapterName
              message: cannot be changed; create another ModelAdapter, and delete
                this one
              rule: self.adapterName == oldSelf.adapterName
          status:
            description: The pods that have the adapter loaded.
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
              desiredReplicas:
                description: The number of ready pods that should have the adapter
                  loaded.
                format: int32
                type: integer
              readyReplicas:
                description: The number of ready pods that list the adapter, loaded
                  from `spec.source`.
                format: int32
                type: integer
              pods:
                description: The names of the first 100 pods counted in `readyReplicas`.
                items:
                  type: string
                type: array
              servingSource:
                description: 'The source of the version that serves requests. During
                  an update it is the old source, until

                  traffic switches.'
                type: string
              drainingPods:
                description: 'The pods that are unloading or replacing the adapter,
                  or have a version other than

                  `servingSource`. Routers send them no requests for the adapter.'
                items:
                  type: string
                type: array
              holders:
                description: 'The pods that may have the adapter loaded. A new leader
                  uses this list to unload it from pods

                  that the server no longer selects.'
                items:
                  description: Pods that may have the adapter loaded, and how the
                    controller connects to their engines.
                  properties:
                    inferenceEngine:
                      description: The inference engine that the pods run.
                      enum:
                      - vLLM
                      - SGLang
                      type: string
                    port:
                      description: The port of the engine's HTTP API.
                      format: int32
                      type: integer
                    protocol:
                      description: The protocol of the engine's HTTP API.
                      enum:
                      - http
                      - https
                      type: string
                    pods:
                      description: The names of the pods.
                      items:
                        type: string
                      type: array
                  required:
                  - inferenceEngine
                  - port
                  - protocol
                  - pods
                  type: object
                type: array
            type: object
