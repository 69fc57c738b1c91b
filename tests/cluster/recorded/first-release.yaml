# What the controller of commit a083b68, the first release, left on an API server: a ModelServing
# whose partition holds a rollout half-way, and a set that was updated in place. Never edit it.
---
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata: {generation: 2, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec}
spec:
  recoveryPolicy: ServingGroupRecreate
  replicas: 2
  rolloutStrategy:
    rollingUpdateConfiguration: {maxUnavailable: 1, partition: 1}
    type: ServingGroupRollingUpdate
  schedulerName: volcano
  template:
    drainSeconds: 1
    restartGracePeriodSeconds: 0
    roles:
    - entryTemplate:
        spec:
          containers:
          - {image: 'engine:2', name: engine}
      maxUnavailable: 1
      name: prefill
      replicas: 1
      workerReplicas: 0
    - entryTemplate:
        spec:
          containers:
          - {image: 'engine:2', name: engine}
      maxUnavailable: 1
      name: decode
      replicas: 1
      workerReplicas: 1
      workerTemplate:
        spec:
          containers:
          - {image: 'engine:2', name: engine}
status:
  availableReplicas: 2
  conditions:
  - {lastTransitionTime: '2026-12-26T09:13:52Z', message: 2 of 2 groups are ready, observedGeneration: 2,
    reason: AllGroupsReady, status: 'True', type: Available}
  - {lastTransitionTime: '2026-12-26T09:13:52Z', message: '', observedGeneration: 2, reason: NoGroupsToUpdate,
    status: 'False', type: UpdateInProgress}
  - {lastTransitionTime: '2026-12-26T09:13:52Z', message: '', observedGeneration: 2, reason: AllGroupsReady,
    status: 'False', type: Progressing}
  currentReplicas: 1
  currentRevision: c8833239b1
  labelSelector: modelserving.volcano.sh/entry=true,modelserving.volcano.sh/name=llm,modelserving.volcano.sh/role=prefill,modelserving.volcano.sh/role-id=prefill-0
  observedGeneration: 2
  replicas: 2
  updateRevision: a934265b07
  updatedReplicas: 1
---
apiVersion: workload.fluid.io/v1alpha1
kind: AdvancedStatefulSet
metadata: {generation: 2, name: web, uid: 0c7d5b00-4f62-4389-a09c-89e4dd950640}
spec:
  podManagementPolicy: Parallel
  replicas: 2
  revisionHistoryLimit: 10
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
      - {image: 'engine:2', name: engine}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, minReadySeconds: 0, partition: 0, paused: false, podUpdatePolicy: InPlaceIfPossible}
    type: RollingUpdate
  volumeClaimTemplates:
  - metadata: {name: weights}
    spec:
      accessModes: [ReadWriteOnce]
      resources:
        requests: {storage: 1Gi}
status:
  availableReplicas: 2
  collisionCount: 0
  conditions:
  - {lastTransitionTime: '2026-12-26T09:13:53Z', message: Every wanted pod is available, observedGeneration: 2,
    reason: AllPodsAvailable, status: 'True', type: Available}
  currentReplicas: 2
  currentRevision: web-e8fee9d3a2
  labelSelector: app=web
  observedGeneration: 2
  readyReplicas: 2
  replicas: 2
  updateRevision: web-e8fee9d3a2
  updatedAvailableReplicas: 2
  updatedReadyReplicas: 2
  updatedReplicas: 2
---
apiVersion: apps/v1
kind: ControllerRevision
metadata:
  name: llm-a934265b07
  labels: {modelserving.volcano.sh/name: llm, modelserving.volcano.sh/revision: a934265b07}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
data:
  data:
  - entryTemplate:
      spec:
        containers:
        - {image: 'engine:2', name: engine}
    name: prefill
    replicas: 1
    workerReplicas: 0
  - entryTemplate:
      spec:
        containers:
        - {image: 'engine:2', name: engine}
    name: decode
    replicas: 1
    workerReplicas: 1
    workerTemplate:
      spec:
        containers:
        - {image: 'engine:2', name: engine}
revision: 1
---
apiVersion: apps/v1
kind: ControllerRevision
metadata:
  name: llm-c8833239b1
  labels: {modelserving.volcano.sh/name: llm, modelserving.volcano.sh/revision: c8833239b1}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
data:
  data:
  - entryTemplate:
      spec:
        containers:
        - {image: 'engine:1', name: engine}
    name: prefill
    replicas: 1
    workerReplicas: 0
  - entryTemplate:
      spec:
        containers:
        - {image: 'engine:1', name: engine}
    name: decode
    replicas: 1
    workerReplicas: 1
    workerTemplate:
      spec:
        containers:
        - {image: 'engine:1', name: engine}
revision: 1
---
apiVersion: apps/v1
kind: ControllerRevision
metadata:
  name: web-8172f15c9e
  labels: {app: web}
  ownerReferences:
  - {apiVersion: workload.fluid.io/v1alpha1, kind: AdvancedStatefulSet, name: web, uid: 0c7d5b00-4f62-4389-a09c-89e4dd950640,
    controller: true, blockOwnerDeletion: true}
data:
  spec:
    template:
      $patch: replace
      metadata:
        labels: {app: web}
      spec:
        containers:
        - {image: 'engine:1', name: engine}
revision: 1
---
apiVersion: apps/v1
kind: ControllerRevision
metadata:
  name: web-e8fee9d3a2
  labels: {app: web}
  ownerReferences:
  - {apiVersion: workload.fluid.io/v1alpha1, kind: AdvancedStatefulSet, name: web, uid: 0c7d5b00-4f62-4389-a09c-89e4dd950640,
    controller: true, blockOwnerDeletion: true}
data:
  spec:
    template:
      $patch: replace
      metadata:
        labels: {app: web}
      spec:
        containers:
        - {image: 'engine:2', name: engine}
revision: 2
---
apiVersion: v1
kind: Service
metadata:
  name: llm-0-decode-0-0
  labels: {modelserving.volcano.sh/group-name: llm-0, modelserving.volcano.sh/name: llm, modelserving.volcano.sh/role: decode,
    modelserving.volcano.sh/role-id: decode-0}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
spec:
  selector: {modelserving.volcano.sh/entry: 'true', modelserving.volcano.sh/group-name: llm-0, modelserving.volcano.sh/role: decode,
    modelserving.volcano.sh/role-id: decode-0}
  clusterIP: None
  clusterIPs: [None]
  type: ClusterIP
  sessionAffinity: None
  publishNotReadyAddresses: true
  ipFamilies: [IPv4]
  ipFamilyPolicy: SingleStack
  internalTrafficPolicy: Cluster
---
apiVersion: v1
kind: Service
metadata:
  name: llm-1-decode-0-0
  labels: {modelserving.volcano.sh/group-name: llm-1, modelserving.volcano.sh/name: llm, modelserving.volcano.sh/role: decode,
    modelserving.volcano.sh/role-id: decode-0}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
spec:
  selector: {modelserving.volcano.sh/entry: 'true', modelserving.volcano.sh/group-name: llm-1, modelserving.volcano.sh/role: decode,
    modelserving.volcano.sh/role-id: decode-0}
  clusterIP: None
  clusterIPs: [None]
  type: ClusterIP
  sessionAffinity: None
  publishNotReadyAddresses: true
  ipFamilies: [IPv4]
  ipFamilyPolicy: SingleStack
  internalTrafficPolicy: Cluster
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weights-web-0
  labels: {app: web}
  finalizers: [kubernetes.io/pvc-protection]
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
  volumeMode: Filesystem
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weights-web-1
  labels: {app: web}
  finalizers: [kubernetes.io/pvc-protection]
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
  volumeMode: Filesystem
---
apiVersion: v1
kind: Pod
metadata:
  name: llm-0-decode-0-0
  labels: {modelserving.volcano.sh/entry: 'true', modelserving.volcano.sh/group-name: llm-0, modelserving.volcano.sh/name: llm,
    modelserving.volcano.sh/revision: c8833239b1, modelserving.volcano.sh/role: decode, modelserving.volcano.sh/role-id: decode-0,
    modelserving.volcano.sh/role-template-hash: 03aa84899a}
  annotations: {inferlane/census: 'decode=1,prefill=1', inferlane/complete: 'true'}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
spec:
  containers:
  - name: engine
    image: engine:1
    env:
    - {name: GROUP_SIZE, value: '2'}
    - {name: ENTRY_ADDRESS, value: llm-0-decode-0-0.test-a932ce8d}
    - {name: WORKER_INDEX, value: '0'}
    resources: {}
    lifecycle:
      preStop:
        sleep: {seconds: 1}
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: File
    imagePullPolicy: IfNotPresent
  restartPolicy: Always
  terminationGracePeriodSeconds: 31
  dnsPolicy: ClusterFirst
  nodeName: node
  securityContext: {}
  schedulerName: volcano
  tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  priority: 0
  enableServiceLinks: true
  preemptionPolicy: PreemptLowerPriority
---
apiVersion: v1
kind: Pod
metadata:
  name: llm-0-decode-0-1
  labels: {modelserving.volcano.sh/group-name: llm-0, modelserving.volcano.sh/name: llm, modelserving.volcano.sh/revision: c8833239b1,
    modelserving.volcano.sh/role: decode, modelserving.volcano.sh/role-id: decode-0, modelserving.volcano.sh/role-template-hash: 03aa84899a}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
spec:
  containers:
  - name: engine
    image: engine:1
    env:
    - {name: GROUP_SIZE, value: '2'}
    - {name: ENTRY_ADDRESS, value: llm-0-decode-0-0.test-a932ce8d}
    - {name: WORKER_INDEX, value: '1'}
    resources: {}
    lifecycle:
      preStop:
        sleep: {seconds: 1}
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: File
    imagePullPolicy: IfNotPresent
  restartPolicy: Always
  terminationGracePeriodSeconds: 31
  dnsPolicy: ClusterFirst
  nodeName: node
  securityContext: {}
  schedulerName: volcano
  tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  priority: 0
  enableServiceLinks: true
  preemptionPolicy: PreemptLowerPriority
---
apiVersion: v1
kind: Pod
metadata:
  name: llm-0-prefill-0-0
  labels: {modelserving.volcano.sh/entry: 'true', modelserving.volcano.sh/group-name: llm-0, modelserving.volcano.sh/name: llm,
    modelserving.volcano.sh/revision: c8833239b1, modelserving.volcano.sh/role: prefill, modelserving.volcano.sh/role-id: prefill-0,
    modelserving.volcano.sh/role-template-hash: 5fc9e1bc4d}
  annotations: {inferlane/census: 'decode=1,prefill=1'}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
spec:
  containers:
  - name: engine
    image: engine:1
    env:
    - {name: GROUP_SIZE, value: '1'}
    - {name: ENTRY_ADDRESS, value: llm-0-prefill-0-0.test-a932ce8d}
    - {name: WORKER_INDEX, value: '0'}
    resources: {}
    lifecycle:
      preStop:
        sleep: {seconds: 1}
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: File
    imagePullPolicy: IfNotPresent
  restartPolicy: Always
  terminationGracePeriodSeconds: 31
  dnsPolicy: ClusterFirst
  nodeName: node
  securityContext: {}
  schedulerName: volcano
  tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  priority: 0
  enableServiceLinks: true
  preemptionPolicy: PreemptLowerPriority
---
apiVersion: v1
kind: Pod
metadata:
  name: llm-1-decode-0-0
  labels: {modelserving.volcano.sh/entry: 'true', modelserving.volcano.sh/group-name: llm-1, modelserving.volcano.sh/name: llm,
    modelserving.volcano.sh/revision: a934265b07, modelserving.volcano.sh/role: decode, modelserving.volcano.sh/role-id: decode-0,
    modelserving.volcano.sh/role-template-hash: 39f1c41ff5}
  annotations: {inferlane/census: 'decode=1,prefill=1', inferlane/complete: 'true'}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
spec:
  containers:
  - name: engine
    image: engine:2
    env:
    - {name: GROUP_SIZE, value: '2'}
    - {name: ENTRY_ADDRESS, value: llm-1-decode-0-0.test-a932ce8d}
    - {name: WORKER_INDEX, value: '0'}
    resources: {}
    lifecycle:
      preStop:
        sleep: {seconds: 1}
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: File
    imagePullPolicy: IfNotPresent
  restartPolicy: Always
  terminationGracePeriodSeconds: 31
  dnsPolicy: ClusterFirst
  nodeName: node
  securityContext: {}
  schedulerName: volcano
  tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  priority: 0
  enableServiceLinks: true
  preemptionPolicy: PreemptLowerPriority
---
apiVersion: v1
kind: Pod
metadata:
  name: llm-1-decode-0-1
  labels: {modelserving.volcano.sh/group-name: llm-1, modelserving.volcano.sh/name: llm, modelserving.volcano.sh/revision: a934265b07,
    modelserving.volcano.sh/role: decode, modelserving.volcano.sh/role-id: decode-0, modelserving.volcano.sh/role-template-hash: 39f1c41ff5}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
spec:
  containers:
  - name: engine
    image: engine:2
    env:
    - {name: GROUP_SIZE, value: '2'}
    - {name: ENTRY_ADDRESS, value: llm-1-decode-0-0.test-a932ce8d}
    - {name: WORKER_INDEX, value: '1'}
    resources: {}
    lifecycle:
      preStop:
        sleep: {seconds: 1}
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: File
    imagePullPolicy: IfNotPresent
  restartPolicy: Always
  terminationGracePeriodSeconds: 31
  dnsPolicy: ClusterFirst
  nodeName: node
  securityContext: {}
  schedulerName: volcano
  tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  priority: 0
  enableServiceLinks: true
  preemptionPolicy: PreemptLowerPriority
---
apiVersion: v1
kind: Pod
metadata:
  name: llm-1-prefill-0-0
  labels: {modelserving.volcano.sh/entry: 'true', modelserving.volcano.sh/group-name: llm-1, modelserving.volcano.sh/name: llm,
    modelserving.volcano.sh/revision: a934265b07, modelserving.volcano.sh/role: prefill, modelserving.volcano.sh/role-id: prefill-0,
    modelserving.volcano.sh/role-template-hash: 12441c1650}
  annotations: {inferlane/census: 'decode=1,prefill=1'}
  ownerReferences:
  - {apiVersion: workload.serving.volcano.sh/v1alpha1, kind: ModelServing, name: llm, uid: 6f9e4cc9-6538-47c2-9501-3a53a11952ec,
    controller: true, blockOwnerDeletion: true}
spec:
  containers:
  - name: engine
    image: engine:2
    env:
    - {name: GROUP_SIZE, value: '1'}
    - {name: ENTRY_ADDRESS, value: llm-1-prefill-0-0.test-a932ce8d}
    - {name: WORKER_INDEX, value: '0'}
    resources: {}
    lifecycle:
      preStop:
        sleep: {seconds: 1}
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: File
    imagePullPolicy: IfNotPresent
  restartPolicy: Always
  terminationGracePeriodSeconds: 31
  dnsPolicy: ClusterFirst
  nodeName: node
  securityContext: {}
  schedulerName: volcano
  tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  priority: 0
  enableServiceLinks: true
  preemptionPolicy: PreemptLowerPriority
---
apiVersion: v1
kind: Pod
metadata:
  name: web-0
  labels: {app: web, apps.kubernetes.io/pod-index: '0', controller-revision-hash: web-e8fee9d3a2, lifecycle.workload.fluid.io/state: Normal,
    statefulset.kubernetes.io/pod-name: web-0}
  annotations: {lifecycle.workload.fluid.io/timestamp: '2026-12-26T09:13:53Z', workload.fluid.io/inplace-update-state: '{"revision":"web-e8fee9d3a2","updateTimestamp":"2026-12-26T09:13:53.272377Z","updateImages":true,"lastContainerStatuses":{"engine":{"imageID":"sha256:200e34ffd6499cc813dc2be72dcd00a53dda32c68371ca183cb0a53a8a5b57a6","containerID":"test://64c2276b-a625-41da-b6b4-12621c6bb823-engine-1","image":"engine:1"}}}'}
  ownerReferences:
  - {apiVersion: workload.fluid.io/v1alpha1, kind: AdvancedStatefulSet, name: web, uid: 0c7d5b00-4f62-4389-a09c-89e4dd950640,
    controller: true, blockOwnerDeletion: true}
spec:
  volumes:
  - name: weights
    persistentVolumeClaim: {claimName: weights-web-0}
  containers:
  - name: engine
    image: engine:2
    resources: {}
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: File
    imagePullPolicy: IfNotPresent
  restartPolicy: Always
  terminationGracePeriodSeconds: 30
  dnsPolicy: ClusterFirst
  nodeName: node
  securityContext: {}
  hostname: web-0
  schedulerName: default-scheduler
  tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  priority: 0
  readinessGates:
  - {conditionType: InPlaceUpdateReady}
  enableServiceLinks: true
  preemptionPolicy: PreemptLowerPriority
---
apiVersion: v1
kind: Pod
metadata:
  name: web-1
  labels: {app: web, apps.kubernetes.io/pod-index: '1', controller-revision-hash: web-e8fee9d3a2, lifecycle.workload.fluid.io/state: Normal,
    statefulset.kubernetes.io/pod-name: web-1}
  annotations: {lifecycle.workload.fluid.io/timestamp: '2026-12-26T09:13:53Z', workload.fluid.io/inplace-update-state: '{"revision":"web-e8fee9d3a2","updateTimestamp":"2026-12-26T09:13:53.158260Z","updateImages":true,"lastContainerStatuses":{"engine":{"imageID":"sha256:200e34ffd6499cc813dc2be72dcd00a53dda32c68371ca183cb0a53a8a5b57a6","containerID":"test://775d27cb-517a-4dab-8adf-6da0b7a7b24c-engine-1","image":"engine:1"}}}'}
  ownerReferences:
  - {apiVersion: workload.fluid.io/v1alpha1, kind: AdvancedStatefulSet, name: web, uid: 0c7d5b00-4f62-4389-a09c-89e4dd950640,
    controller: true, blockOwnerDeletion: true}
spec:
  volumes:
  - name: weights
    persistentVolumeClaim: {claimName: weights-web-1}
  containers:
  - name: engine
    image: engine:2
    resources: {}
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: File
    imagePullPolicy: IfNotPresent
  restartPolicy: Always
  terminationGracePeriodSeconds: 30
  dnsPolicy: ClusterFirst
  nodeName: node
  securityContext: {}
  hostname: web-1
  schedulerName: default-scheduler
  tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  priority: 0
  readinessGates:
  - {conditionType: InPlaceUpdateReady}
  enableServiceLinks: true
  preemptionPolicy: PreemptLowerPriority
