---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelroutes.networking.serving.volcano.sh
spec:
  group: networking.serving.volcano.sh
  names:
    kind: ModelRoute
    listKind: ModelRouteList
    plural: modelroutes
    singular: modelroute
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
      jsonPath: .spec.modelName
    - name: Accepted
      type: string
      jsonPath: .status.conditions[?(@.type=="Accepted")].status
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: Routes the requests for a model name, or for LoRA adapters, to
          backends.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            description: networking.serving.volcano.sh/v1alpha1.
            type: string
          kind:
            description: ModelRoute.
            type: string
          metadata:
            type: object
          spec:
            description: Routes the requests for a model name, or for LoRA adapters,
              to backends.
            properties:
              modelName:
                description: The name that clients send as `model`.
                type: string
              loraAdapters:
                description: Adapter names that clients may send as `model`. They
                  reach the engine unchanged.
                items:
                  type: string
                maxItems: 10
                type: array
              parentRefs:
                description: Only these Gateways serve the route. Requires a router
                  with --enable-gateway-api.
                items:
                  description: A Gateway whose listeners serve the route.
                  properties:
                    name:
                      description: The parent's name.
                      type: string
                    group:
                      default: gateway.networking.k8s.io
                      description: The parent's API group.
                      type: string
                    kind:
                      default: Gateway
                      description: The parent's kind.
                      type: string
                    namespace:
                      description: The parent's namespace, by default the route's.
                      type: string
                    sectionName:
                      description: The name of one of the parent's listeners.
                      type: string
                    port:
                      description: The port of the parent's listeners.
                      format: int32
                      maximum: 65535
                      minimum: 1
                      type: integer
                  required:
                  - name
                  type: object
                type: array
              rules:
                description: Evaluated in order. The first matching rule handles the
                  request.
                items:
                  description: Sends the requests that match to its targets.
                  properties:
                    name:
                      description: Names the rule in status messages and in `inferlane
                        explain`.
                      type: string
                    modelMatch:
                      description: Without it the rule matches every request.
                      properties:
                        headers:
                          additionalProperties:
                            description: Matches a string. Precedence is `exact`,
                              `prefix`, `regex`. With none, any string matches.
                            properties:
                              exact:
                                description: The exact value.
                                type: string
                              prefix:
                                description: A prefix of the value.
                                type: string
                              regex:
                                description: An RE2 pattern, not anchored.
                                type: string
                            type: object
                          description: Matchers by case-insensitive header name. The
                            first value is used; a missing header is "".
                          type: object
                        uri:
                          description: Matches the path, without the query string.
                          properties:
                            exact:
                              description: The exact value.
                              type: string
                            prefix:
                              description: A prefix of the value.
                              type: string
                            regex:
                              description: An RE2 pattern, not anchored.
                              type: string
                          type: object
                        body:
                          description: Matches fields of the request body.
                          properties:
                            model:
                              description: The model name that the client sent.
                              type: string
                          type: object
                      type: object
                    targetModels:
                      description: One target is selected for each request, at random
                        by weight.
                      items:
                        description: A backend in the route's namespace.
                        properties:
                          modelServerName:
                            description: A ModelServer. Set this or externalModelProviderName.
                            type: string
                          externalModelProviderName:
                            description: An ExternalModelProvider. Set this or modelServerName.
                            type: string
                          weight:
                            default: 100
                            description: Its share of the rule's traffic, relative
                              to the other targets.
                            format: int32
                            maximum: 100
                            minimum: 0
                            type: integer
                        type: object
                        x-kubernetes-validations:
                        - message: set exactly one of modelServerName and externalModelProviderName
                          rule: (has(self.modelServerName) && self.modelServerName
                            != '') != (has(self.externalModelProviderName) && self.externalModelProviderName
                            != '')
                      maxItems: 16
                      minItems: 1
                      type: array
                  required:
                  - targetModels
                  type: object
                maxItems: 16
                type: array
              rateLimit:
                description: Tokens allowed per unit of time. An omitted limit is
                  unlimited.
                properties:
                  inputTokensPerUnit:
                    description: The maximum number of prompt tokens, over all of
                      the route's requests.
                    format: int64
                    maximum: 4294967295
                    minimum: 1
                    type: integer
                  outputTokensPerUnit:
                    description: The maximum number of output tokens, over all of
                      the route's requests.
                    format: int64
                    maximum: 4294967295
                    minimum: 1
                    type: integer
                  unit:
                    default: second
                    description: The period of both limits. A month is 30 days.
                    enum:
                    - second
                    - minute
                    - hour
                    - day
                    - month
                    type: string
                  global:
                    description: Shares one rate limit among all router replicas.
                    properties:
                      redis:
                        description: The server that stores the shared rate limit
                          state.
                        properties:
                          address:
                            description: host:port of a Valkey or Redis server.
                            type: string
                        required:
                        - address
                        type: object
                    type: object
                type: object
            required:
            - rules
            type: object
            x-kubernetes-validations:
            - message: set modelName, loraAdapters or both
              rule: (has(self.modelName) && self.modelName != '') || (has(self.loraAdapters)
                && size(self.loraAdapters) > 0)
            - message: modelName is immutable
              rule: '(has(self.modelName) ? self.modelName : '''') == (has(oldSelf.modelName)
                ? oldSelf.modelName : '''')'
          status:
            description: The observed state of the route.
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
              ownedNames:
                description: The names that this route's namespace owns for as long
                  as the route lists them.
                items:
                  description: A name that the route's namespace owns on one port,
                    excluding other namespaces' routes.
                  properties:
                    name:
                      description: The model or adapter name.
                      type: string
                    port:
                      description: The port of a Gateway's listener. Absent for the
                        router's --port.
                      format: int32
                      maximum: 65535
                      minimum: 1
                      type: integer
                    hostname:
                      description: The listener's hostname. Absent for every host.
                      type: string
                    gatewayNamespace:
                      description: The namespace of the listener's Gateway.
                      type: string
                  required:
                  - name
                  type: object
                type: array
              controllerNames:
                description: The controllers of this route's Gateways, if one of those
                  Gateways accepts it.
                items:
                  type: string
                type: array
            type: object
