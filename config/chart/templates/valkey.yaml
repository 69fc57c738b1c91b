{{- $valkey := include "inferlane.valkey" . | fromYaml }}
{{- $component := list . "valkey" }}
{{- if $valkey.ownSecret }}
{{- $stored := lookup "v1" "Secret" .Release.Namespace $valkey.passwordSecret.name }}
apiVersion: v1
kind: Secret
{{ include "inferlane.metadata" (list . "valkey" "valkey") }}
data:
  password: {{ dig "data" "password" "" $stored | default (randAlphaNum 32 | b64enc) | quote }}
{{- end }}
{{- if $valkey.own }}
{{- include "inferlane.valkey.checkMemory" $valkey }}
{{- $maxMemoryBytes := include "inferlane.bytes" $valkey.maxMemory | int64 }}
{{- $migrationSource := include "inferlane.valkey.migrationSource" . }}
{{- if and $valkey.persistence.enabled (not $valkey.persistence.existingClaim) }}
{{- $claim := lookup "v1" "PersistentVolumeClaim" .Release.Namespace (printf "%s-valkey" (include "inferlane.name" .)) }}
{{- /* While the log is compacted, the volume holds two snapshots and two logs. */}}
{{- $defaultSize := printf "%dGi" (div (add (mul $maxMemoryBytes 4) 1073741823) 1073741824) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "inferlane.metadata" (list . "valkey" "valkey") }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $valkey.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      # Not every StorageClass can resize, so an existing claim changes only if persistence.size is set.
      storage: {{ $valkey.persistence.size | default (dig "spec" "resources" "requests" "storage" $defaultSize $claim) | quote }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "inferlane.metadata" (list . "valkey" "valkey") }}
spec:
  replicas: 1
  {{- if $migrationSource }}
  # The old pod serves until the new one has its volume and a copy of the data.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- else }}
  # Two pods must never write to one volume.
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "inferlane.selector" $component | nindent 6 }}
  template:
    metadata:
      # Without the chart's version, so that an upgrade does not restart it.
      labels: {{- include "inferlane.selector" $component | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      securityContext: {{- include "inferlane.podSecurityContext" $component | nindent 8 }}
      priorityClassName: {{ .Values.router.priorityClassName | quote }}
      nodeSelector: {{- toYaml $valkey.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $valkey.tolerations | nindent 8 }}
      volumes:
        - {{ include "inferlane.valkey.volume" . | indent 10 | trim }}
      {{- if $migrationSource }}
      initContainers:
        - name: copy-data
          image: {{ quote $valkey.image }}
          command: [sh, -c]
          args:
            - {{ .Files.Get "files/copy-valkey-data.sh" | replace "$" "$$" | quote }}
          workingDir: /data
          env:
            - {name: SOURCE_HOST, value: {{ quote $migrationSource }}}
            - {name: SOURCE_PORT, value: {{ quote $valkey.port }}}
            - {name: MAX_RESPONSE_RECORDS, value: {{ div $maxMemoryBytes 1024 | quote }}}
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {{- toYaml $valkey.passwordSecret | nindent 18 }}
          volumeMounts:
            - {name: data, mountPath: /data}
          securityContext: {{- include "inferlane.securityContext" $component | nindent 12 }}
          resources: {{- toYaml $valkey.resources | nindent 12 }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ quote $valkey.image }}
          command: [valkey-server]
          workingDir: /data
          args:
            - --port
            - {{ quote $valkey.port }}
            - --requirepass
            - $(PASSWORD)
            - --save
            - ""
            - --appendonly
            - "yes"
            # With everysec, Valkey can reply before it has written the change to the log.
            - --appendfsync
            - always
            - --maxmemory
            - {{ quote $valkey.maxMemory }}
            - --maxmemory-policy
            - noeviction
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {{- toYaml $valkey.passwordSecret | nindent 18 }}
          ports:
            - {name: valkey, containerPort: {{ $valkey.port }}}
          volumeMounts:
            - {name: data, mountPath: /data}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          securityContext: {{- include "inferlane.securityContext" $component | nindent 12 }}
          resources: {{- toYaml $valkey.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
{{ include "inferlane.metadata" (list . "valkey" "valkey") }}
spec:
  selector: {{- include "inferlane.selector" $component | nindent 4 }}
  ports:
    - {name: valkey, port: {{ $valkey.port }}, targetPort: valkey}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "inferlane.metadata" (list . "valkey" "valkey") }}
spec:
  podSelector:
    matchLabels: {{- include "inferlane.selector" $component | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "inferlane.selector" (list . "router") | nindent 14 }}
      ports:
        - port: {{ $valkey.port }}
  {{- if $migrationSource }}
  {{- $valkeyPods := list (dict "podSelector" (dict "matchLabels" (include "inferlane.selector" $component | fromYaml))) }}
    # For copy-data.
    - from: {{- toYaml $valkeyPods | nindent 8 }}
      ports:
        - port: {{ $valkey.port }}
  egress:
    - to: {{- toYaml $valkeyPods | nindent 8 }}
      ports:
        - port: {{ $valkey.port }}
  {{- end }}
{{- end }}
