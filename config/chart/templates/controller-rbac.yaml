{{- define "inferlane.controller.work" }}
- apiGroups: [workload.serving.volcano.sh]
  resources: [modelservings]
  verbs: [get, list, watch]
- apiGroups: [workload.fluid.io]
  resources: [advancedstatefulsets]
  verbs: [get, list, watch]
- apiGroups: [workload.serving.volcano.sh]
  resources: [modelservings/status]
  verbs: [patch]
- apiGroups: [workload.fluid.io]
  resources: [advancedstatefulsets/status]
  verbs: [patch]
# Clusters with OwnerReferencesPermissionEnforcement require this to set blockOwnerDeletion.
- apiGroups: [workload.serving.volcano.sh]
  resources: [modelservings/finalizers]
  verbs: [update]
- apiGroups: [workload.fluid.io]
  resources: [advancedstatefulsets/finalizers]
  verbs: [update]
# A ModelAdapter is patched only for its finalizer.
- apiGroups: [inferlane.local]
  resources: [modeladapters]
  verbs: [get, list, watch, patch]
- apiGroups: [inferlane.local]
  resources: [modeladapters/status]
  verbs: [patch]
- apiGroups: [networking.serving.volcano.sh]
  resources: [modelservers]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods, services]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [list, watch, create, patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch, create, patch, delete]
{{- if .Values.controller.webhook.evictions }}
# The eviction webhook reads the pod, and records allowed evictions on the ModelServing.
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
- apiGroups: [workload.serving.volcano.sh]
  resources: [modelservings]
  verbs: [patch]
{{- end }}
- apiGroups: [scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [list, watch, create, patch, delete]
{{- end }}

{{- define "inferlane.controller.crd" }}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [podgroups.scheduling.volcano.sh]
  verbs: [list, watch]
{{- end }}

{{- define "inferlane.controller.lease" }}
{{- include "inferlane.leaseRules" "inferlane-controller" }}
{{- end }}

{{- if .Values.controller.enabled -}}
{{ include "inferlane.serviceAccount" (list . "controller") }}
{{ include "inferlane.grant" (list . "controller" "work" .Values.watchNamespace "inferlane.controller.work") }}
{{ include "inferlane.grant" (list . "controller" "crd" "" "inferlane.controller.crd") }}
{{ include "inferlane.grant" (list . "controller" "lease" (.Values.watchNamespace | default .Release.Namespace) "inferlane.controller.lease") }}
{{- end }}
