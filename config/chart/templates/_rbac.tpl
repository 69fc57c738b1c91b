{{/*
Grants rules to a component's ServiceAccount: in a namespace, or cluster-wide if that is empty.
Takes (list $ COMPONENT PURPOSE NAMESPACE RULES), where RULES names a template.
*/}}
{{- define "inferlane.grant" -}}
{{- $root := index . 0 }}
{{- $component := index . 1 }}
{{- $name := printf "%s:%s-%s" (include "inferlane.globalName" $root) $component (index . 2) }}
{{- $namespace := index . 3 }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" $name "labels" (include "inferlane.labels" (list $root $component) | fromYaml) }}
{{- if $namespace }}
{{- $_ := set $metadata "namespace" $namespace }}
{{- end -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- include (index . 4) $root | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "inferlane.name" $root }}-{{ $component }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}

{{/* Takes the Lease's name. RBAC cannot limit a create by name. */}}
{{- define "inferlane.leaseRules" }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ . }}]
  verbs: [get, update]
{{- end }}

{{/* The namespaces whose Secrets the router reads, as a JSON list. ["*"] means all. */}}
{{- define "inferlane.secretNamespaces" -}}
{{- $watched := .Values.watchNamespace }}
{{- $namespaces := .Values.router.secretNamespaces | default (list ($watched | default .Release.Namespace)) | uniq }}
{{- if has "*" $namespaces }}
{{- $namespaces = list ($watched | default "*") }}
{{- end }}
{{- if and $watched (without $namespaces $watched) }}
{{- fail (printf "router.secretNamespaces may list only watchNamespace (%s), since the router reads no other" $watched) }}
{{- end }}
{{- toJson (empty .Values.router.readSecrets | ternary list $namespaces) }}
{{- end }}
