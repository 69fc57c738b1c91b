{{- define "inferlane.router.work" }}
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [networking.serving.volcano.sh]
  resources: [modelroutes, modelservers, externalmodelproviders]
  verbs: [get, list, watch]
- apiGroups: [networking.serving.volcano.sh]
  resources: [modelroutes/status, modelservers/status, externalmodelproviders/status]
  verbs: [patch]
- apiGroups: [inferlane.local]
  resources: [modeladapters]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
{{- with .Values.router.gatewayApi }}
{{- if .enabled }}
- apiGroups: [gateway.networking.k8s.io]
  resources: [gateways, referencegrants{{ if .inferenceExtension }}, httproutes{{ end }}]
  verbs: [get, list, watch]
- apiGroups: [gateway.networking.k8s.io]
  resources: [gateways/status{{ if .inferenceExtension }}, httproutes/status{{ end }}]
  verbs: [patch]
{{- if .inferenceExtension }}
- apiGroups: [inference.networking.k8s.io]
  resources: [inferencepools]
  verbs: [get, list, watch]
- apiGroups: [inference.networking.k8s.io]
  resources: [inferencepools/status]
  verbs: [patch]
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "inferlane.router.secrets" }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [list, watch]
{{- end }}

{{/* These are cluster-scoped, so they need a ClusterRole even with watchNamespace. */}}
{{- define "inferlane.router.classes" }}
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch]
- apiGroups: [gateway.networking.k8s.io]
  resources: [gatewayclasses]
  verbs: [get, list, watch{{ if include "inferlane.makesDefaultGateway" . }}, create{{ end }}]
- apiGroups: [gateway.networking.k8s.io]
  resources: [gatewayclasses/status]
  verbs: [patch]
{{- end }}

{{- define "inferlane.router.lease" }}
{{- include "inferlane.leaseRules" "inferlane-router" }}
{{- if include "inferlane.makesDefaultGateway" . }}
- apiGroups: [gateway.networking.k8s.io]
  resources: [gateways]
  verbs: [create]
{{- end }}
{{- end -}}

{{ include "inferlane.serviceAccount" (list . "router") }}
{{ include "inferlane.grant" (list . "router" "work" .Values.watchNamespace "inferlane.router.work") }}
{{ include "inferlane.grant" (list . "router" "lease" (.Values.watchNamespace | default .Release.Namespace) "inferlane.router.lease") }}
{{- range include "inferlane.secretNamespaces" . | fromJsonArray }}
{{ include "inferlane.grant" (list $ "router" "secrets" (eq . "*" | ternary "" .) "inferlane.router.secrets") }}
{{- end }}
{{- if (.Values.router.gatewayApi).enabled }}
{{ include "inferlane.grant" (list . "router" "classes" "" "inferlane.router.classes") }}
{{- end }}
