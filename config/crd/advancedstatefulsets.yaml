---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: advancedstatefulsets.workload.fluid.io
spec:
  group: workload.fluid.io
  names:
    kind: AdvancedStatefulSet
    listKind: AdvancedStatefulSetList
    plural: advancedstatefulsets
    singular: advancedstatefulset
    shortNames:
    - asts
    categories:
    - inferlane
    - fluid
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.labelSelector
    additionalPrinterColumns:
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Current
      type: integer
      jsonPath: .status.replicas
    - name: Updated
      type: integer
      jsonPath: .status.updatedReplicas
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Available")].reason
    - name: Containers
      type: string
      jsonPath: .spec.template.spec.containers[*].name
      priority: 1
    - name: Images
      type: string
      jsonPath: .spec.template.spec.containers[*].image
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: Pods with stable names and volumes, which can move to a new image
          without being recreated.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            description: workload.fluid.io/v1alpha1.
            type: string
          kind:
            description: AdvancedStatefulSet.
            type: string
          metadata:
            type: object
          spec:
            description: Pods with stable names and volumes, which can move to a new
              image without being recreated.
            properties:
              replicas:
                default: 1
                description: The number of pods.
                format: int32
                maximum: 10000
                minimum: 0
                type: integer
              selector:
                description: Must match the template's labels. It cannot be changed.
                properties:
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      type: string
                    description: Labels that a pod must have, with these values.
                    maxProperties: 64
                    type: object
                  matchExpressions:
                    description: Requirements that a pod's labels must all meet.
                    items:
                      properties:
                        key:
                          description: The label key.
                          type: string
                        operator:
                          description: The relation between the label and `values`.
                          enum: &id001
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: Required for In and NotIn, and must be empty
                            otherwise.
                          items:
                            type: string
                          type: array
                      required: &id002
                      - key
                      - operator
                      type: object
                    type: array
                type: object
                x-kubernetes-validations: &id003
                - message: must not be empty, or it would select every pod
                  rule: (has(self.matchLabels) && size(self.matchLabels) > 0) || (has(self.matchExpressions)
                    && size(self.matchExpressions) > 0)
              template:
                description: The pod template. A change starts a rollout.
                properties:
                  metadata:
                    description: The pod's labels, which must match the selector,
                      and its annotations and finalizers.
                    properties:
                      labels:
                        additionalProperties:
                          type: string
                        description: The labels of each object made from the template.
                        type: object
                      annotations:
                        additionalProperties:
                          type: string
                        description: The annotations of each object made from the
                          template.
                        type: object
                      finalizers:
                        description: The finalizers of each object made from the template.
                        items:
                          type: string
                        type: array
                      name:
                        description: Has no effect on a pod, which is named after
                          the set.
                        type: string
                      creationTimestamp:
                        description: Go clients write it as null. It has no effect.
                        type: string
                    type: object
                  spec:
                    description: The pod's spec.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - spec
                type: object
              serviceName:
                description: The pods' DNS subdomain. The Service is not created.
                  It cannot be changed.
                maxLength: 63
                pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$
                type: string
              podManagementPolicy:
                default: OrderedReady
                description: OrderedReady creates, removes and updates one pod at
                  a time. Parallel does not wait.
                enum:
                - OrderedReady
                - Parallel
                type: string
              ordinals:
                description: How the pods are numbered.
                properties:
                  start:
                    default: 0
                    description: The ordinal of the first pod.
                    format: int32
                    minimum: 0
                    type: integer
                type: object
              reserveOrdinals:
                description: 'Ordinals to skip: integers, or inclusive ranges such
                  as "3-5".'
                items:
                  maximum: 2147483647
                  minimum: 0
                  pattern: ^ *([0-9]{1,10}) *- *([0-9]{1,10}) *$
                  x-kubernetes-int-or-string: true
                type: array
              revisionHistoryLimit:
                default: 10
                description: The number of ControllerRevisions to keep, in addition
                  to those in use.
                format: int32
                minimum: 0
                type: integer
              progressDeadlineSeconds:
                description: 'A rollout in which no new pod becomes available for
                  this long gets the condition Stalled. The

                  default is 1800.'
                format: int32
                minimum: 1
                type: integer
              drainSeconds:
                description: 'How long a pod keeps running, out of rotation, before
                  it is deleted or restarts on a new

                  image, so that its requests can finish. It becomes a preStop sleep
                  on each new container that

                  has no preStop hook. 0 adds none. The default is 30.'
                format: int32
                minimum: 0
                type: integer
              scaleStrategy:
                description: Limits the rate of scale-up.
                properties:
                  maxUnavailable:
                    description: With Parallel, no pod is created while this many
                      are unavailable. The minimum is 1.
                    maximum: 2147483647
                    minimum: 0
                    pattern: ^(100|[0-9]{1,2})%$
                    x-kubernetes-int-or-string: true
                type: object
              updateStrategy:
                description: How pods are updated to a new template.
                properties:
                  type:
                    default: RollingUpdate
                    description: With OnDelete a pod gets the new template only after
                      it is deleted.
                    enum:
                    - RollingUpdate
                    - OnDelete
                    type: string
                  rollingUpdate:
                    description: The budget, order and method of a rolling update.
                    properties:
                      partition:
                        default: 0
                        description: The number of lowest-ordinal pods that keep the
                          current revision.
                        format: int32
                        minimum: 0
                        type: integer
                      maxUnavailable:
                        default: 1
                        description: The maximum number of unavailable pods during
                          an update. It rounds down, to at least 1.
                        maximum: 2147483647
                        minimum: 0
                        pattern: ^(100|[0-9]{1,2})%$
                        x-kubernetes-int-or-string: true
                      podUpdatePolicy:
                        default: ReCreate
                        description: An in-place update keeps the pod. It can change
                          only metadata and container images.
                        enum:
                        - ReCreate
                        - InPlaceIfPossible
                        - InPlaceOnly
                        type: string
                      paused:
                        default: false
                        description: Starts no further pod updates. Scaling and updates
                          in progress continue.
                        type: boolean
                      minReadySeconds:
                        default: 0
                        description: How long a pod must be Ready before it counts
                          as available.
                        format: int32
                        maximum: 300
                        minimum: 0
                        type: integer
                      inPlaceUpdateStrategy:
                        description: How a pod is updated in place.
                        properties:
                          gracePeriodSeconds:
                            default: 0
                            description: How long a pod is out of rotation before
                              its image changes, so that its requests end.
                            format: int32
                            minimum: 0
                            type: integer
                        type: object
                      unorderedUpdate:
                        description: Orders updates by label, not ordinal. `partition`
                          is then the number of pods not updated.
                        properties:
                          priorityStrategy:
                            description: Which pods to update first. Ties go to the
                              highest ordinal.
                            properties:
                              weightPriority:
                                description: Pods with the highest sum of matching
                                  weights are updated first.
                                items:
                                  properties:
                                    weight:
                                      description: Added to the priority of each pod
                                        that matches.
                                      format: int32
                                      maximum: 100
                                      minimum: 0
                                      type: integer
                                    matchSelector:
                                      description: Selects the pods that match every
                                        term. At least one term is required.
                                      properties:
                                        matchLabels:
                                          additionalProperties:
                                            maxLength: 63
                                            type: string
                                          description: Labels that a pod must have,
                                            with these values.
                                          maxProperties: 64
                                          type: object
                                        matchExpressions:
                                          description: Requirements that a pod's labels
                                            must all meet.
                                          items:
                                            properties:
                                              key:
                                                description: The label key.
                                                type: string
                                              operator:
                                                description: The relation between
                                                  the label and `values`.
                                                enum: *id001
                                                type: string
                                              values:
                                                description: Required for In and NotIn,
                                                  and must be empty otherwise.
                                                items:
                                                  type: string
                                                type: array
                                            required: *id002
                                            type: object
                                          type: array
                                      type: object
                                      x-kubernetes-validations: *id003
                                  required:
                                  - weight
                                  - matchSelector
                                  type: object
                                maxItems: 64
                                type: array
                              orderPriority:
                                description: 'Pods are ordered by the first of these
                                  labels that they have, then by the numeric suffix
                                  of

                                  its value, highest first. Pods with none of the
                                  labels are updated first.'
                                items:
                                  properties:
                                    orderedKey:
                                      description: The key of a label whose values
                                        end in a number.
                                      minLength: 1
                                      type: string
                                  required:
                                  - orderedKey
                                  type: object
                                maxItems: 64
                                type: array
                            type: object
                            x-kubernetes-validations:
                            - fieldPath: .orderPriority
                              message: cannot be set together with weightPriority
                              rule: '!(has(self.weightPriority) && size(self.weightPriority)
                                > 0 && has(self.orderPriority) && size(self.orderPriority)
                                > 0)'
                          scatterStrategy:
                            description: The pods with one of these labels are spread
                              evenly over the rollout.
                            items:
                              properties:
                                key:
                                  description: The label's key.
                                  minLength: 1
                                  type: string
                                value:
                                  description: The label's value.
                                  type: string
                              required:
                              - key
                              - value
                              type: object
                            maxItems: 64
                            type: array
                            x-kubernetes-list-map-keys:
                            - key
                            - value
                            x-kubernetes-list-type: map
                        type: object
                    type: object
                type: object
                x-kubernetes-validations:
                - fieldPath: .rollingUpdate
                  message: cannot be set with type OnDelete
                  rule: self.type != 'OnDelete' || !has(self.rollingUpdate)
              lifecycle:
                description: Hooks that let another controller block a pod's lifecycle
                  transitions.
                properties:
                  preNormal:
                    description: A new pod is not available until it has every label
                      and finalizer of this hook.
                    properties:
                      labelsHandler:
                        additionalProperties:
                          type: string
                        description: The labels of this hook.
                        type: object
                      finalizersHandler:
                        description: The finalizers of this hook.
                        items:
                          type: string
                        type: array
                      markPodNotReady:
                        default: false
                        description: Sets the readiness gate FluidPodReady to False
                          while the pod waits for this hook.
                        type: boolean
                    type: object
                  inPlaceUpdate:
                    description: 'An in-place update starts when the pod has none
                      of this hook''s labels and finalizers, and

                      completes when it has all.'
                    properties:
                      labelsHandler:
                        additionalProperties:
                          type: string
                        description: The labels of this hook.
                        type: object
                      finalizersHandler:
                        description: The finalizers of this hook.
                        items:
                          type: string
                        type: array
                      markPodNotReady:
                        default: false
                        description: Sets the readiness gate FluidPodReady to False
                          while the pod waits for this hook.
                        type: boolean
                    type: object
                  preDelete:
                    description: The controller deletes a pod only when it has none
                      of this hook's labels and finalizers.
                    properties:
                      labelsHandler:
                        additionalProperties:
                          type: string
                        description: The labels of this hook.
                        type: object
                      finalizersHandler:
                        description: The finalizers of this hook.
                        items:
                          type: string
                        type: array
                      markPodNotReady:
                        default: false
                        description: Sets the readiness gate FluidPodReady to False
                          while the pod waits for this hook.
                        type: boolean
                    type: object
                type: object
              volumeClaimTemplates:
                description: Each pod gets one claim per template, as the volume of
                  the same name.
                items:
                  properties:
                    apiVersion:
                      description: Optional. If set, it must be v1.
                      enum:
                      - v1
                      type: string
                    kind:
                      description: Optional. If set, it must be PersistentVolumeClaim.
                      enum:
                      - PersistentVolumeClaim
                      type: string
                    metadata:
                      description: The name of the volume, and the claim's labels,
                        annotations and finalizers.
                      properties:
                        labels:
                          additionalProperties:
                            type: string
                          description: The labels of each object made from the template.
                          type: object
                        annotations:
                          additionalProperties:
                            type: string
                          description: The annotations of each object made from the
                            template.
                          type: object
                        finalizers:
                          description: The finalizers of each object made from the
                            template.
                          items:
                            type: string
                          type: array
                        name:
                          description: Names the pod's volume. The claim is called
                            `<name>-<pod>`.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        creationTimestamp:
                          description: Go clients write it as null. It has no effect.
                          type: string
                      required:
                      - name
                      type: object
                    spec:
                      description: The claim's spec. An edit applies to the claims
                        that are created afterwards.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    status:
                      description: Go clients write it empty. It has no effect.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - metadata
                  - spec
                  type: object
                type: array
              volumeClaimUpdateStrategy:
                description: How a change to volumeClaimTemplates affects existing
                  claims.
                properties:
                  type:
                    default: OnDelete
                    description: Claims are never resized. OnPodRollingUpdate is reported
                      in the condition FieldsIgnored.
                    enum:
                    - OnDelete
                    - OnPodRollingUpdate
                    type: string
                type: object
              persistentVolumeClaimRetentionPolicy:
                description: When the claims made from volumeClaimTemplates are deleted.
                properties:
                  whenDeleted:
                    default: Retain
                    description: What happens to the claims when the set is deleted.
                    enum:
                    - Retain
                    - Delete
                    type: string
                  whenScaled:
                    default: Retain
                    description: What happens to a pod's claims when its ordinal is
                      removed by a scale-down.
                    enum:
                    - Retain
                    - Delete
                    type: string
                type: object
            required:
            - selector
            - template
            type: object
            x-kubernetes-validations:
            - fieldPath: .reserveOrdinals
              message: has a range that ends before it starts
              rule: '!has(self.reserveOrdinals) || [0, 1, 2, 3, 4, 5, 6, 7, 8, 9,
                10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26,
                27, 28, 29].all(i, i >= size(self.reserveOrdinals) || type(self.reserveOrdinals[i])
                == int || [self.reserveOrdinals[i].findAll(''\\d+'')].all(ends, size(ends)
                != 2 || int(ends[0]) <= int(ends[1])))'
            - fieldPath: .selector
              message: cannot be changed
              rule: self.selector == oldSelf.selector
            - fieldPath: .serviceName
              message: cannot be changed
              rule: '(has(self.serviceName) ? self.serviceName : '''') == (has(oldSelf.serviceName)
                ? oldSelf.serviceName : '''')'
            - fieldPath: .selector
              message: must match the template's labels
              rule: '!has(self.selector.matchLabels) || self.selector.matchLabels.all(key,
                has(self.template.metadata) && has(self.template.metadata.labels)
                && key in self.template.metadata.labels && self.template.metadata.labels[key]
                == self.selector.matchLabels[key])'
            - fieldPath: .updateStrategy.rollingUpdate.maxUnavailable
              message: must be 1; any other value needs podManagementPolicy Parallel
              rule: '!(self.podManagementPolicy != ''Parallel'' && has(self.updateStrategy)
                && has(self.updateStrategy.rollingUpdate)) || self.updateStrategy.rollingUpdate.maxUnavailable
                == 1'
            - fieldPath: .updateStrategy.rollingUpdate.unorderedUpdate
              message: needs podManagementPolicy Parallel
              rule: '!(self.podManagementPolicy != ''Parallel'' && has(self.updateStrategy)
                && has(self.updateStrategy.rollingUpdate)) || !has(self.updateStrategy.rollingUpdate.unorderedUpdate)'
          status:
            description: The observed state of the AdvancedStatefulSet.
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
              replicas:
                description: The set's pods, including those that are being deleted.
                format: int32
                type: integer
              readyReplicas:
                description: Pods that are Ready.
                format: int32
                type: integer
              availableReplicas:
                description: Pods that have been Ready for `minReadySeconds`, and
                  wait for no update or hook.
                format: int32
                type: integer
              currentReplicas:
                description: Pods at `currentRevision`.
                format: int32
                type: integer
              updatedReplicas:
                description: Pods at `updateRevision`.
                format: int32
                type: integer
              updatedReadyReplicas:
                description: Pods at `updateRevision` that are Ready.
                format: int32
                type: integer
              updatedAvailableReplicas:
                description: Pods at `updateRevision` that are available.
                format: int32
                type: integer
              currentRevision:
                description: The last revision that every pod was ready at. The partition
                  keeps pods on it.
                type: string
              updateRevision:
                description: The revision of `spec.template`.
                type: string
              stableRevision:
                description: Like `currentRevision`, but set only after pods ran it.
                  Its ControllerRevision is kept.
                type: string
              collisionCount:
                description: The number of hash collisions in ControllerRevision names.
                format: int32
                type: integer
              labelSelector:
                description: '`spec.selector` as text, for autoscalers.'
                type: string
              rollout:
                description: The progress of a rollout. Present only while one is
                  in progress.
                properties:
                  observedGeneration:
                    description: The generation that `readyPods` was counted for.
                    format: int64
                    type: integer
                  readyPods:
                    description: The highest number of pods of the new revision that
                      were ready at the same time.
                    format: int32
                    type: integer
                  lastProgressTime:
                    description: When the rollout began, or `readyPods` last increased.
                      Absent while the rollout is paused.
                    format: date-time
                    type: string
                type: object
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.size() <= 52 && !self.metadata.name.contains('.')
          message: metadata.name must have at most 52 characters and no dot
