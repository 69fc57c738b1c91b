{{- define "inferlane.webhook.certificate" }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "inferlane.name" . }}-webhook-certs]
  verbs: [get, update]
{{- end }}

{{- define "inferlane.webhook.bundle" }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [{{ include "inferlane.globalName" . }}]
  verbs: [get, update]
{{- end }}

{{- if and .Values.controller.webhook.evictions (not .Values.controller.webhook.enabled) }}
{{- fail "controller.webhook.evictions needs controller.webhook.enabled" }}
{{- end }}
{{- if .Values.controller.webhook.enabled }}
{{- if not .Values.controller.enabled }}
{{- fail "controller.webhook.enabled needs controller.enabled: the controller serves the webhook" }}
{{- end -}}
apiVersion: v1
kind: Service
{{ include "inferlane.metadata" (list . "controller" "webhook") }}
spec:
  selector: {{- include "inferlane.selector" (list . "controller") | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ include "inferlane.globalName" . }}
  labels: {{- include "inferlane.labels" (list . "controller") | nindent 4 }}
webhooks:
  - name: validate.inferlane.local
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ .Values.controller.webhook.failurePolicy }}
    # Only spec changes are validated, so a finalizer can be removed while no controller runs.
    matchConditions:
      - name: spec-changes
        expression: oldObject == null || object.?spec != oldObject.?spec
    # The controller fills in caBundle.
    clientConfig:
      service:
        name: {{ include "inferlane.name" . }}-webhook
        namespace: {{ quote .Release.Namespace }}
        path: /validate
    {{- with .Values.watchNamespace }}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
    {{- end }}
    rules:
      - apiGroups: [networking.serving.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [modelroutes, modelservers, externalmodelproviders]
        operations: [CREATE, UPDATE]
      - apiGroups: [workload.serving.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [modelservings]
        operations: [CREATE, UPDATE]
      - apiGroups: [workload.fluid.io]
        apiVersions: [v1alpha1]
        resources: [advancedstatefulsets]
        operations: [CREATE, UPDATE]
      - apiGroups: [inferlane.local]
        apiVersions: [v1alpha1]
        resources: [modeladapters]
        operations: [CREATE, UPDATE]
  {{- if .Values.controller.webhook.evictions }}
  - name: evictions.inferlane.local
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    # It is called for every pod's eviction, so an outage must never block a drain.
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service:
        name: {{ include "inferlane.name" . }}-webhook
        namespace: {{ quote .Release.Namespace }}
        path: /validate-eviction
    {{- with .Values.watchNamespace }}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
    {{- end }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/eviction]
        operations: [CREATE]
  {{- end }}
{{ include "inferlane.grant" (list . "controller" "certificate" .Release.Namespace "inferlane.webhook.certificate") }}
{{ include "inferlane.grant" (list . "controller" "bundle" "" "inferlane.webhook.bundle") }}
{{- end }}
