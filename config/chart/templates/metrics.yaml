{{- range $component := .Values.controller.enabled | ternary (list "router" "controller") (list "router") }}
---
apiVersion: v1
kind: Service
{{ include "inferlane.metadata" (list $ $component (printf "%s-metrics" $component)) }}
spec:
  selector: {{- include "inferlane.selector" (list $ $component) | nindent 4 }}
  # Scrape unready replicas too, to diagnose startup and draining.
  publishNotReadyAddresses: true
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
{{- if $.Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "inferlane.metadata" (list $ $component $component) }}
    {{- with $.Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "inferlane.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $.Values.serviceMonitor.interval }}
{{- end }}
{{- end }}
