{{- $router := .Values.router }}
{{- $component := list . "router" }}
{{- $gatewayPorts := include "inferlane.gatewayPorts" . | fromJsonArray }}
{{- $scheme := empty $router.tlsSecret | ternary "HTTP" "HTTPS" -}}
apiVersion: v1
kind: ConfigMap
{{ include "inferlane.metadata" (list . "router" "router") }}
data:
  router.yaml: | {{- $router.config | default dict | toYaml | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "inferlane.metadata" (list . "router" "router") }}
spec:
  {{- if not $router.autoscaling.enabled }}
  replicas: {{ $router.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{- include "inferlane.selector" $component | nindent 6 }}
  template:
    {{- include "inferlane.podMetadata" $component | nindent 4 }}
    spec:
      {{- include "inferlane.podSpec" $component | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $router.drain.delaySeconds $router.drain.timeoutSeconds 10 }}
      containers:
        - {{ include "inferlane.container" $component | indent 10 | trim }}
          args:
            - serve
            - --port=8080
            - --metrics-port=9090
            - --config=/etc/inferlane/config/router.yaml
            - --drain-delay={{ int $router.drain.delaySeconds }}s
            {{- with .Values.watchNamespace }}
            - --namespace={{ . }}
            {{- end }}
            - --secret-namespaces={{ include "inferlane.secretNamespaces" . | fromJsonArray | join "," }}
            {{- if $router.tlsSecret }}
            - --tls-cert=/etc/inferlane/tls/tls.crt
            - --tls-key=/etc/inferlane/tls/tls.key
            {{- end }}
            {{- if eq (toString $router.podMetrics) "false" }}
            - --pod-metrics=false
            {{- end }}
            {{- with $router.gatewayApi }}
            {{- if .enabled }}
            - --enable-gateway-api
            - --enable-gateway-api-inference-extension={{ .inferenceExtension | default false }}
            {{- with .controllerName }}
            - {{ printf "--gateway-controller-name=%s" . | quote }}
            {{- end }}
            {{- range .addresses | default (list (printf "%s-router.%s.svc" (include "inferlane.name" $) $.Release.Namespace)) }}
            - {{ printf "--gateway-address=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- range $router.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: DRAIN_TIMEOUT
              value: {{ int $router.drain.timeoutSeconds }}s
            {{- with include "inferlane.valkey" . | fromYaml }}
            {{- if .host }}
            - name: REDIS_HOST
              value: {{ quote .host }}
            - name: REDIS_PORT
              value: {{ quote .port }}
            {{- end }}
            {{- if .tls }}
            - name: REDIS_TLS
              value: "true"
            {{- end }}
            {{- if .passwordSecret.name }}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {{- toYaml .passwordSecret | nindent 18 }}
            {{- end }}
            {{- end }}
            {{- with $router.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
            {{- range $gatewayPorts }}
            {{- if ne (int .) 8080 }}
            - {name: gateway-{{ int . }}, containerPort: {{ int . }}}
            {{- end }}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 3
          # A high threshold, because restarting a router that is only busy would abort all its streams.
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: config, mountPath: /etc/inferlane/config, readOnly: true}
            {{- if $router.apiKeysSecret }}
            - {name: keys, mountPath: /etc/inferlane/keys, readOnly: true}
            {{- end }}
            {{- if $router.tlsSecret }}
            - {name: tls, mountPath: /etc/inferlane/tls, readOnly: true}
            {{- end }}
            {{- with $router.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "inferlane.name" . }}-router}
        {{- with $router.apiKeysSecret }}
        - name: keys
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $router.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $router.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
{{ include "inferlane.metadata" (list . "router" "router") }}
  annotations: {{- toYaml $router.service.annotations | nindent 4 }}
spec:
  type: {{ $router.service.type }}
  selector: {{- include "inferlane.selector" $component | nindent 4 }}
  ports:
    - {name: {{ lower $scheme }}, port: {{ $router.service.port }}, targetPort: http}
    {{- range $gatewayPorts }}
    {{- if ne (int .) (int $router.service.port) }}
    - {name: gateway-{{ int . }}, port: {{ int . }}, targetPort: {{ int . }}}
    {{- end }}
    {{- end }}
---
{{ include "inferlane.disruptionBudget" $component }}
{{- if $router.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "inferlane.metadata" (list . "router" "router") }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "inferlane.name" . }}-router
  minReplicas: {{ $router.autoscaling.minReplicas }}
  maxReplicas: {{ $router.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: {{ $router.autoscaling.targetCPUUtilizationPercentage }}
{{- end }}
