{{- /* The bundled Valkey always has a policy, in valkey.yaml. The debug port is on loopback. */}}
{{- $policy := .Values.networkPolicy | default dict }}
{{- $valkey := include "inferlane.valkey" . | fromYaml }}
{{- if $policy.enabled }}
{{- range $component := .Values.controller.enabled | ternary (list "router" "controller") (list "router") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "inferlane.metadata" (list $ $component $component) }}
spec:
  podSelector:
    matchLabels: {{- include "inferlane.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 9090}]
      from: {{- include "inferlane.scrapers" (list $ $component) | nindent 8 }}
    {{- if eq $component "router" }}
    - ports:
        {{- range include "inferlane.gatewayPorts" $ | fromJsonArray | default (list 8080) }}
        - port: {{ int . }}
        {{- end }}
      {{- with $policy.clients }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- else if $.Values.controller.webhook.enabled }}
    # No selector matches the API server, and on some clusters it calls through a proxy.
    - ports: [{port: 8443}]
    {{- end }}
  egress:
    {{- if $policy.egress }}
    # To any address, since a node-local DNS cache is not a pod.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    # A policy sees the port of the pod behind a Service, which for OpenShift's DNS is not 53.
    - ports: [{port: 5353, protocol: UDP}, {port: 5353, protocol: TCP}]
      to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: openshift-dns}
    # Engines, on whichever ports their ModelServers name. The controller loads adapters there.
    - to:
        {{- with $.Values.watchNamespace }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
        {{- else }}
        - namespaceSelector: {}
        {{- end }}
    {{- if and (eq $component "router") $valkey.host }}
    - ports: [{port: {{ int $valkey.port }}}]
      {{- if $valkey.own }}
      to:
        - podSelector:
            matchLabels: {{- include "inferlane.selector" (list $ "valkey") | nindent 14 }}
      {{- end }}
    {{- end }}
    {{- toYaml $policy.egress | nindent 4 }}
    {{- else }}
    - {}
    {{- end }}
{{- end }}
{{- else if include "inferlane.protectsMetrics" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "inferlane.metadata" (list . "router" "router") }}
spec:
  podSelector:
    matchLabels: {{- include "inferlane.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9090}]
      from: {{- include "inferlane.scrapers" (list . "router") | nindent 8 }}
    # Every other port stays open, a sidecar's too. Some network plugins ignore endPort, so the router's ports are listed.
    - ports:
        {{- range include "inferlane.gatewayPorts" . | fromJsonArray | default (list 8080) }}
        - port: {{ int . }}
        {{- end }}
        - {port: 1, endPort: 9089}
        - {port: 9091, endPort: 65535}
{{- end }}
