---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelservings.workload.serving.volcano.sh
spec:
  group: workload.serving.volcano.sh
  names:
    kind: ModelServing
    listKind: ModelServingList
    plural: modelservings
    singular: modelserving
    categories:
    - inferlane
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
    - name: Replicas
      type: integer
      jsonPath: .status.replicas
    - name: Available
      type: integer
      jsonPath: .status.availableReplicas
    - name: Updated
      type: integer
      jsonPath: .status.updatedReplicas
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Available")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: Runs groups of engine pods, and rolls them within an availability
          budget.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            description: workload.serving.volcano.sh/v1alpha1.
            type: string
          kind:
            description: ModelServing.
            type: string
          metadata:
            type: object
          spec:
            description: Runs groups of engine pods, and rolls them within an availability
              budget.
            properties:
              replicas:
                default: 1
                description: The number of groups.
                format: int32
                minimum: 0
                type: integer
              schedulerName:
                default: volcano
                description: The scheduler of every pod. With `volcano`, each group
                  gets a PodGroup.
                type: string
              recoveryPolicy:
                default: RoleRecreate
                description: 'What is recreated when a pod is lost: its role replica,
                  its group, or only that pod.'
                enum:
                - RoleRecreate
                - ServingGroupRecreate
                - None
                type: string
              rolloutStrategy:
                description: How a change to the roles' pods is rolled out.
                properties:
                  type:
                    default: ServingGroupRollingUpdate
                    description: Replace whole groups, or replace role replicas inside
                      every group.
                    enum:
                    - ServingGroupRollingUpdate
                    - RoleRollingUpdate
                    type: string
                  updateMethod:
                    description: InPlace keeps the pods if only their containers'
                      images change. The default is Recreate.
                    enum:
                    - Recreate
                    - InPlace
                    type: string
                  progressDeadlineSeconds:
                    description: 'A rollout in which no new pod becomes ready for
                      this long gets the condition Stalled, and a

                      pod whose in-place update takes this long counts as failed.
                      The default is 1800.'
                    format: int32
                    minimum: 1
                    type: integer
                  rollingUpdateConfiguration:
                    description: The budget of ServingGroupRollingUpdate.
                    properties:
                      maxUnavailable:
                        default: 1
                        description: The maximum number of unavailable groups. A percentage
                          rounds down.
                        maximum: 2147483647
                        minimum: 0
                        pattern: ^(100|[0-9]{1,2})%$
                        x-kubernetes-int-or-string: true
                      maxSurge:
                        description: The maximum number of extra groups in a rollout.
                          A percentage rounds up. The default is 0.
                        maximum: 2147483647
                        minimum: 0
                        pattern: ^[0-9]{1,9}%$
                        x-kubernetes-int-or-string: true
                      partition:
                        description: The number of lowest-ordinal groups that keep
                          their revision. A percentage rounds up.
                        maximum: 2147483647
                        minimum: 0
                        pattern: ^(100|[0-9]{1,2})%$
                        x-kubernetes-int-or-string: true
                    type: object
                  roleCoordination:
                    description: Under RoleRollingUpdate, keeps the roles of each
                      group at about the same progress.
                    properties:
                      roles:
                        description: At least two roles. Empty means all.
                        items:
                          maxLength: 63
                          type: string
                        maxItems: 4
                        type: array
                        x-kubernetes-list-type: set
                      maxSkew:
                        description: 'How far a role may be ahead of the slowest,
                          as a percentage of its replicas: 1% to 100%.'
                        maxLength: 4
                        pattern: ^(100|0?[1-9][0-9]?)%$
                        type: string
                      dependencies:
                        description: A role starts updating after its dependencies,
                          which keep an old replica while it has one.
                        items:
                          properties:
                            role:
                              description: The dependent role, which sends requests
                                to the roles in `dependsOn`.
                              maxLength: 63
                              type: string
                            dependsOn:
                              description: The roles that `role` sends requests to.
                              items:
                                maxLength: 63
                                type: string
                              maxItems: 4
                              type: array
                              x-kubernetes-list-type: set
                          required:
                          - role
                          - dependsOn
                          type: object
                        maxItems: 4
                        type: array
                        x-kubernetes-list-map-keys:
                        - role
                        x-kubernetes-list-type: map
                    required:
                    - maxSkew
                    type: object
                  evictionStrategy:
                    description: The minimum number of ready units that must remain
                      after an eviction, as in a node drain.
                    properties:
                      protectionLevel:
                        default: ServingGroup
                        description: Whether the units are groups, or the replicas
                          of a role within each group.
                        enum:
                        - ServingGroup
                        - Role
                        type: string
                      minAvailable:
                        description: 'For ServingGroup: the minimum number of ready
                          groups. A percentage rounds up.'
                        maximum: 2147483647
                        minimum: 0
                        pattern: ^(100|[0-9]{1,2})%$
                        x-kubernetes-int-or-string: true
                      roleMinAvailable:
                        additionalProperties:
                          maximum: 2147483647
                          minimum: 0
                          pattern: ^(100|[0-9]{1,2})%$
                          x-kubernetes-int-or-string: true
                        description: 'For Role: the minimum number of ready replicas,
                          by role. Unlisted roles are not protected.'
                        maxProperties: 4
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .minAvailable
                      message: is required with protectionLevel ServingGroup
                      rule: self.protectionLevel != 'ServingGroup' || has(self.minAvailable)
                    - fieldPath: .roleMinAvailable
                      message: is required with protectionLevel Role
                      rule: self.protectionLevel != 'Role' || (has(self.roleMinAvailable)
                        && size(self.roleMinAvailable) > 0)
                type: object
                x-kubernetes-validations:
                - fieldPath: .rollingUpdateConfiguration.maxUnavailable
                  message: must be above 0 unless maxSurge is, or no rollout can progress
                  rule: 'self.type == ''RoleRollingUpdate'' || !has(self.rollingUpdateConfiguration)
                    || !((type(self.rollingUpdateConfiguration.maxUnavailable) ==
                    int ? self.rollingUpdateConfiguration.maxUnavailable == 0 : self.rollingUpdateConfiguration.maxUnavailable
                    == ''0%'') && (!has(self.rollingUpdateConfiguration.maxSurge)
                    || (type(self.rollingUpdateConfiguration.maxSurge) == int ? self.rollingUpdateConfiguration.maxSurge
                    == 0 : self.rollingUpdateConfiguration.maxSurge == ''0%'')))'
                - fieldPath: .roleCoordination
                  message: needs type RoleRollingUpdate
                  rule: self.type == 'RoleRollingUpdate' || !has(self.roleCoordination)
              revisionHistoryLimit:
                description: 'The number of ControllerRevisions to keep, in addition
                  to those in use and the last that was

                  fully available. The default is 10.'
                format: int32
                minimum: 0
                type: integer
              plugins:
                description: Plugins that modify each pod before it is created, applied
                  in order.
                items:
                  description: Modifies each pod before it is created.
                  properties:
                    name:
                      description: '`demo-pod-tweaks` applies its `config`. `headless-service`
                        gives every pod of a role with a

                        workerTemplate a DNS name. `lws-standard-labels` adds a LeaderWorkerSet''s
                        labels.'
                      enum:
                      - demo-pod-tweaks
                      - headless-service
                      - lws-standard-labels
                      type: string
                    type:
                      default: BuiltIn
                      description: There are only built-in plugins.
                      enum:
                      - BuiltIn
                      type: string
                    config:
                      description: 'For `demo-pod-tweaks`: `runtimeClassName`, `annotations`
                        and `env`.'
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    scope:
                      description: The pods that the plugin changes. By default, all.
                      properties:
                        roles:
                          description: The roles whose pods the plugin changes. Empty
                            means all.
                          items:
                            type: string
                          type: array
                        target:
                          default: All
                          description: Which pods of a role replica the plugin changes.
                          enum:
                          - All
                          - Entry
                          - Worker
                          type: string
                      type: object
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - fieldPath: .scope.target
                    message: must be All for headless-service
                    rule: self.name != 'headless-service' || !has(self.scope) || self.scope.target
                      == 'All'
                type: array
              template:
                description: The template of each group.
                properties:
                  restartGracePeriodSeconds:
                    default: 0
                    description: 'How long a failed or restarted pod may stay unready
                      before `recoveryPolicy` applies. With -1,

                      an unready pod is never deleted.'
                    format: int64
                    minimum: -1
                    type: integer
                  drainSeconds:
                    default: 30
                    description: 'How long a deleted pod keeps running, out of rotation,
                      so that its requests can finish.

                      It becomes a preStop sleep on each new container that has no
                      preStop hook. 0 adds none.'
                    format: int32
                    minimum: 0
                    type: integer
                  gangPolicy:
                    description: The minimum part of a group that must be schedulable
                      before any of its pods is scheduled.
                    properties:
                      minRoleReplicas:
                        additionalProperties:
                          format: int32
                          minimum: 0
                          type: integer
                        description: The minimum schedulable replicas, by role. The
                          default is all of the role's replicas.
                        maxProperties: 4
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .minRoleReplicas
                      message: is immutable
                      rule: has(self.minRoleReplicas) == has(oldSelf.minRoleReplicas)
                        && (!has(self.minRoleReplicas) || self.minRoleReplicas ==
                        oldSelf.minRoleReplicas)
                  networkTopology:
                    description: Network topology constraints for Volcano's placement
                      of the pods.
                    properties:
                      groupPolicy:
                        description: Applies to each group as a whole.
                        properties:
                          mode:
                            default: hard
                            description: '`hard` keeps the pods pending until they
                              fit. `soft` places them anyway.'
                            enum: &id001
                            - hard
                            - soft
                            type: string
                          highestTierAllowed:
                            description: The highest HyperNode tier that the pods
                              may span.
                            format: int32
                            minimum: 0
                            type: integer
                          highestTierName:
                            description: The highest HyperNode tier that the pods
                              may span, by name.
                            maxLength: 253
                            type: string
                        type: object
                        x-kubernetes-validations: &id002
                        - fieldPath: .highestTierName
                          message: cannot be set together with highestTierAllowed
                          rule: '!(has(self.highestTierAllowed) && has(self.highestTierName))'
                      rolePolicy:
                        description: 'Applies to each replica of every role. Deprecated:
                          set `roles[].networkTopology`.'
                        properties:
                          mode:
                            default: hard
                            description: '`hard` keeps the pods pending until they
                              fit. `soft` places them anyway.'
                            enum: *id001
                            type: string
                          highestTierAllowed:
                            description: The highest HyperNode tier that the pods
                              may span.
                            format: int32
                            minimum: 0
                            type: integer
                          highestTierName:
                            description: The highest HyperNode tier that the pods
                              may span, by name.
                            maxLength: 253
                            type: string
                        type: object
                        x-kubernetes-validations: *id002
                    type: object
                  roles:
                    description: One to four roles, such as prefill and decode.
                    items:
                      description: One kind of engine in a group, such as prefill
                        or decode.
                      properties:
                        name:
                          description: Part of each pod's name, and the value of its
                            label `modelserving.volcano.sh/role`.
                          maxLength: 12
                          pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        replicas:
                          default: 1
                          description: The number of role replicas in each group.
                          format: int32
                          minimum: 0
                          type: integer
                        entryTemplate:
                          description: The template of the entry pod, which receives
                            requests.
                          properties:
                            metadata:
                              description: The pod's labels and annotations.
                              properties:
                                labels:
                                  additionalProperties:
                                    type: string
                                  description: The labels of each object made from
                                    the template.
                                  type: object
                                annotations:
                                  additionalProperties:
                                    type: string
                                  description: The annotations of each object made
                                    from the template.
                                  type: object
                              type: object
                            spec:
                              description: The pod's spec.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          required: &id003
                          - spec
                          type: object
                        workerReplicas:
                          description: The number of worker pods per entry pod.
                          format: int32
                          maximum: 4096
                          minimum: 0
                          type: integer
                        workerTemplate:
                          description: The template of the worker pods. It is not
                            validated if `workerReplicas` is 0.
                          properties:
                            metadata:
                              description: The pod's labels and annotations.
                              properties:
                                labels:
                                  additionalProperties:
                                    type: string
                                  description: The labels of each object made from
                                    the template.
                                  type: object
                                annotations:
                                  additionalProperties:
                                    type: string
                                  description: The annotations of each object made
                                    from the template.
                                  type: object
                              type: object
                            spec:
                              description: The pod's spec.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          required: *id003
                          type: object
                        maxUnavailable:
                          default: 1
                          description: With RoleRollingUpdate, the maximum number
                            of this role's unavailable replicas per group.
                          maximum: 2147483647
                          minimum: 0
                          pattern: ^(100|[0-9]{1,2})%$
                          x-kubernetes-int-or-string: true
                        maxSurge:
                          description: 'With RoleRollingUpdate, the maximum number
                            of extra replicas per group during a rollout. A

                            percentage rounds up. The default is 0.'
                          maximum: 2147483647
                          minimum: 0
                          pattern: ^[0-9]{1,9}%$
                          x-kubernetes-int-or-string: true
                        partition:
                          description: With RoleRollingUpdate, the number of lowest-ordinal
                            replicas that keep their revision.
                          maximum: 2147483647
                          minimum: 0
                          pattern: ^(100|[0-9]{1,2})%$
                          x-kubernetes-int-or-string: true
                        networkTopology:
                          description: Applies to each replica of this role. Editing
                            it restarts no pod.
                          properties:
                            mode:
                              default: hard
                              description: '`hard` keeps the pods pending until they
                                fit. `soft` places them anyway.'
                              enum: *id001
                              type: string
                            highestTierAllowed:
                              description: The highest HyperNode tier that the pods
                                may span.
                              format: int32
                              minimum: 0
                              type: integer
                            highestTierName:
                              description: The highest HyperNode tier that the pods
                                may span, by name.
                              maxLength: 253
                              type: string
                          type: object
                          x-kubernetes-validations: *id002
                      required:
                      - name
                      - entryTemplate
                      - workerReplicas
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .workerTemplate
                        message: is required when workerReplicas is above 0
                        rule: self.workerReplicas == 0 || has(self.workerTemplate)
                    maxItems: 4
                    minItems: 1
                    type: array
                required:
                - roles
                type: object
                x-kubernetes-validations:
                - fieldPath: .gangPolicy
                  message: cannot be removed once set
                  rule: '!has(oldSelf.gangPolicy) || has(self.gangPolicy)'
                - fieldPath: .roles
                  message: role names must be unique
                  rule: self.roles.all(a, self.roles.exists_one(b, a.name == b.name))
                - fieldPath: .gangPolicy.minRoleReplicas
                  message: each entry must name a role, and be at most that role's
                    replicas
                  rule: '!has(self.gangPolicy) || !has(self.gangPolicy.minRoleReplicas)
                    || self.gangPolicy.minRoleReplicas.all(name, self.roles.exists(role,
                    role.name == name && self.gangPolicy.minRoleReplicas[name] <=
                    role.replicas))'
                - fieldPath: .roles
                  message: spec.template.roles[0].networkTopology cannot be set together
                    with spec.template.networkTopology.rolePolicy
                  rule: size(self.roles) <= 0 || !(has(self.roles[0].networkTopology)
                    && has(self.networkTopology) && has(self.networkTopology.rolePolicy))
                - fieldPath: .roles
                  message: spec.template.roles[1].networkTopology cannot be set together
                    with spec.template.networkTopology.rolePolicy
                  rule: size(self.roles) <= 1 || !(has(self.roles[1].networkTopology)
                    && has(self.networkTopology) && has(self.networkTopology.rolePolicy))
                - fieldPath: .roles
                  message: spec.template.roles[2].networkTopology cannot be set together
                    with spec.template.networkTopology.rolePolicy
                  rule: size(self.roles) <= 2 || !(has(self.roles[2].networkTopology)
                    && has(self.networkTopology) && has(self.networkTopology.rolePolicy))
                - fieldPath: .roles
                  message: spec.template.roles[3].networkTopology cannot be set together
                    with spec.template.networkTopology.rolePolicy
                  rule: size(self.roles) <= 3 || !(has(self.roles[3].networkTopology)
                    && has(self.networkTopology) && has(self.networkTopology.rolePolicy))
            required:
            - template
            type: object
            x-kubernetes-validations:
            - fieldPath: .recoveryPolicy
              message: ServingGroupRecreate cannot be used with RoleRollingUpdate
              rule: '!(has(self.rolloutStrategy) && self.rolloutStrategy.type == ''RoleRollingUpdate'')
                || self.recoveryPolicy != ''ServingGroupRecreate'''
            - fieldPath: .template.roles
              message: spec.template.roles[0].maxUnavailable must be above 0 unless
                maxSurge is, or no rollout can progress
              rule: 'size(self.template.roles) <= 0 || !((has(self.rolloutStrategy)
                && self.rolloutStrategy.type == ''RoleRollingUpdate'') && self.template.roles[0].replicas
                > 0 && type(self.template.roles[0].maxUnavailable) == int && (type(self.template.roles[0].maxUnavailable)
                == int ? self.template.roles[0].maxUnavailable == 0 : self.template.roles[0].maxUnavailable
                == ''0%'') && (!has(self.template.roles[0].maxSurge) || (type(self.template.roles[0].maxSurge)
                == int ? self.template.roles[0].maxSurge == 0 : self.template.roles[0].maxSurge
                == ''0%'')))'
            - fieldPath: .template.roles
              message: spec.template.roles[1].maxUnavailable must be above 0 unless
                maxSurge is, or no rollout can progress
              rule: 'size(self.template.roles) <= 1 || !((has(self.rolloutStrategy)
                && self.rolloutStrategy.type == ''RoleRollingUpdate'') && self.template.roles[1].replicas
                > 0 && type(self.template.roles[1].maxUnavailable) == int && (type(self.template.roles[1].maxUnavailable)
                == int ? self.template.roles[1].maxUnavailable == 0 : self.template.roles[1].maxUnavailable
                == ''0%'') && (!has(self.template.roles[1].maxSurge) || (type(self.template.roles[1].maxSurge)
                == int ? self.template.roles[1].maxSurge == 0 : self.template.roles[1].maxSurge
                == ''0%'')))'
            - fieldPath: .template.roles
              message: spec.template.roles[2].maxUnavailable must be above 0 unless
                maxSurge is, or no rollout can progress
              rule: 'size(self.template.roles) <= 2 || !((has(self.rolloutStrategy)
                && self.rolloutStrategy.type == ''RoleRollingUpdate'') && self.template.roles[2].replicas
                > 0 && type(self.template.roles[2].maxUnavailable) == int && (type(self.template.roles[2].maxUnavailable)
                == int ? self.template.roles[2].maxUnavailable == 0 : self.template.roles[2].maxUnavailable
                == ''0%'') && (!has(self.template.roles[2].maxSurge) || (type(self.template.roles[2].maxSurge)
                == int ? self.template.roles[2].maxSurge == 0 : self.template.roles[2].maxSurge
                == ''0%'')))'
            - fieldPath: .template.roles
              message: spec.template.roles[3].maxUnavailable must be above 0 unless
                maxSurge is, or no rollout can progress
              rule: 'size(self.template.roles) <= 3 || !((has(self.rolloutStrategy)
                && self.rolloutStrategy.type == ''RoleRollingUpdate'') && self.template.roles[3].replicas
                > 0 && type(self.template.roles[3].maxUnavailable) == int && (type(self.template.roles[3].maxUnavailable)
                == int ? self.template.roles[3].maxUnavailable == 0 : self.template.roles[3].maxUnavailable
                == ''0%'') && (!has(self.template.roles[3].maxSurge) || (type(self.template.roles[3].maxSurge)
                == int ? self.template.roles[3].maxSurge == 0 : self.template.roles[3].maxSurge
                == ''0%'')))'
          status:
            description: The observed state of the ModelServing.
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
                description: Groups that exist, including those being deleted.
                format: int32
                type: integer
              availableReplicas:
                description: Groups whose pods are all ready.
                format: int32
                type: integer
              updatedReplicas:
                description: Groups with no outdated pod.
                format: int32
                type: integer
              currentReplicas:
                description: Groups that are not updated; all groups once a rollout
                  is complete.
                format: int32
                type: integer
              currentRevision:
                description: The revision before the rollout, which groups below the
                  partition keep.
                type: string
              updateRevision:
                description: The revision of the spec.
                type: string
              stableRevision:
                description: The last revision at which every group was ready. Its
                  ControllerRevision is always kept.
                type: string
              collisionCount:
                description: The number of hash collisions in ControllerRevision names.
                format: int32
                type: integer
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
              labelSelector:
                description: Selects one pod of each group, for autoscalers.
                type: string
            type: object
