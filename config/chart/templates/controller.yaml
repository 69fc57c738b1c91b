{{- $controller := .Values.controller }}
{{- $component := list . "controller" }}
{{- if $controller.enabled -}}
apiVersion: apps/v1
kind: Deployment
{{ include "inferlane.metadata" (list . "controller" "controller") }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels: {{- include "inferlane.selector" $component | nindent 6 }}
  template:
    {{- include "inferlane.podMetadata" $component | nindent 4 }}
    spec:
      {{- include "inferlane.podSpec" $component | nindent 6 }}
      containers:
        - {{ include "inferlane.container" $component | indent 10 | trim }}
          args:
            - controller
            - --metrics-port=9090
            {{- with .Values.watchNamespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- if $controller.webhook.enabled }}
            - --enable-webhook
            {{- if $controller.webhook.evictions }}
            - --enable-eviction-webhook
            {{- end }}
            - --webhook-port=8443
            - --webhook-configuration={{ include "inferlane.globalName" . }}
            - --cert-secret-name={{ include "inferlane.name" . }}-webhook-certs
            {{- end }}
            {{- range $controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- with $controller.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9090}
            {{- if $controller.webhook.enabled }}
            - {name: webhook, containerPort: 8443}
            {{- end }}
          {{- if $controller.webhook.enabled }}
          # The API server keeps calling the webhook briefly after the pod is deleted.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts: {{- toYaml $controller.volumeMounts | nindent 12 }}
      volumes: {{- toYaml $controller.volumes | nindent 8 }}
---
{{ include "inferlane.disruptionBudget" $component }}
{{- end }}
