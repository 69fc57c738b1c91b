{{- /* Exposes the router's Service through an existing gateway or ingress controller. */}}
{{- $router := .Values.router }}
{{- $service := printf "%s-router" (include "inferlane.name" .) }}
{{- if ($router.httpRoute).enabled }}
{{- with $router.httpRoute }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "inferlane.metadata" (list $ "router" "router") }}
  annotations: {{- toYaml (.annotations | default dict) | nindent 4 }}
spec:
  {{- if not .parentRefs }}
  {{- fail "router.httpRoute.parentRefs must name a Gateway" }}
  {{- end }}
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ $service }}, port: {{ $router.service.port }}}
      timeouts: {request: {{ .timeout | default "0s" | quote }}}
{{- end }}
{{- end }}
{{- if ($router.ingress).enabled }}
{{- with $router.ingress }}
{{- $streams := dict }}
{{- range $name, $value := dict "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" "proxy-body-size" "0" "backend-protocol" (empty $router.tlsSecret | ternary "HTTP" "HTTPS") }}
{{- $_ := set $streams (printf "nginx.ingress.kubernetes.io/%s" $name) $value }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "inferlane.metadata" (list $ "router" "router") }}
  annotations: {{- mergeOverwrite $streams (.annotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {secretName: {{ quote .tlsSecret }}, hosts: {{ toJson (.hosts | default list) }}}
  {{- end }}
  rules:
    {{- range .hosts | default (list "") }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $service }}, port: {number: {{ $router.service.port }}}}
    {{- end }}
{{- end }}
{{- end }}
