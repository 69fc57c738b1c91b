---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: externalmodelproviders.networking.serving.volcano.sh
spec:
  group: networking.serving.volcano.sh
  names:
    kind: ExternalModelProvider
    listKind: ExternalModelProviderList
    plural: externalmodelproviders
    singular: externalmodelprovider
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
    - name: Type
      type: string
      jsonPath: .spec.providerType
    - name: Model
      type: string
      jsonPath: .spec.model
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
        description: A hosted OpenAI or Anthropic API.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            description: networking.serving.volcano.sh/v1alpha1.
            type: string
          kind:
            description: ExternalModelProvider.
            type: string
          metadata:
            type: object
          spec:
            description: A hosted OpenAI or Anthropic API.
            properties:
              providerType:
                default: OpenAI
                description: The provider's API, which determines the request paths
                  that it supports.
                enum:
                - OpenAI
                - Anthropic
                type: string
              model:
                description: The model's name at the provider. It replaces `model`
                  in the request.
                maxLength: 256
                type: string
              baseURL:
                description: The https base URL, in the form that the vendor's SDK
                  accepts.
                pattern: ^https://.+
                type: string
              insecureSkipVerify:
                default: false
                description: Skip verification of the provider's TLS certificate.
                type: boolean
              auth:
                description: The credential that the provider is called with.
                properties:
                  scheme:
                    description: By default Bearer for OpenAI and APIKey for Anthropic.
                    enum:
                    - Bearer
                    - APIKey
                    type: string
                  secretRef:
                    description: A key of a Secret in the provider's namespace.
                    properties:
                      name:
                        description: The name of the Secret, which must have the credential
                          label.
                        minLength: 1
                        type: string
                      key:
                        description: The key in the Secret whose value is the credential.
                        minLength: 1
                        type: string
                      optional:
                        description: 'Must not be true: the provider is never called
                          without its credential.'
                        type: boolean
                    required:
                    - name
                    - key
                    type: object
                    x-kubernetes-validations:
                    - message: the credential cannot be optional
                      rule: '!has(self.optional) || !self.optional'
                required:
                - secretRef
                type: object
              headers:
                additionalProperties:
                  type: string
                description: HTTP headers added to every request.
                type: object
            required:
            - baseURL
            type: object
            x-kubernetes-validations:
            - fieldPath: .baseURL
              message: must start with https://. For an engine on plain HTTP use a
                ModelServer, which selects its pods or lists addresses in spec.endpoints
              rule: self.baseURL.startsWith('https://')
          status:
            description: The observed state of the object.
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
            type: object
