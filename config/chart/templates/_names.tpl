{{/* The prefix of every name. It is truncated so that the longest suffix fits in 63 characters. */}}
{{- define "inferlane.name" -}}
{{- $derived := contains "inferlane" .Release.Name | ternary .Release.Name (printf "%s-inferlane" .Release.Name) -}}
{{- .Values.fullnameOverride | default $derived | trunc 44 | trimSuffix "-" -}}
{{- end }}

{{/* The prefix for objects outside the release's namespace, where releases with the same name could collide. */}}
{{- define "inferlane.globalName" -}}
{{ include "inferlane.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{/* These take (list $ COMPONENT). */}}
{{- define "inferlane.selector" -}}
app.kubernetes.io/name: inferlane
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "inferlane.labels" -}}
{{ include "inferlane.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Takes (list $ COMPONENT SUFFIX). */}}
{{- define "inferlane.metadata" -}}
metadata:
  name: {{ include "inferlane.name" (first .) }}-{{ last . }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "inferlane.labels" (initial .) | nindent 4 }}
{{- end }}
