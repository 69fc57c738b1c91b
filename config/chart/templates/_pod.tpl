{{/* Templates shared by router and controller pods. Each takes (list $ COMPONENT). */}}

{{- define "inferlane.podMetadata" -}}
{{- $values := get (first .).Values (last .) -}}
metadata:
  labels: {{- merge (include "inferlane.labels" . | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 4 }}
  annotations: {{- toYaml $values.podAnnotations | nindent 4 }}
{{- end }}

{{- define "inferlane.podSpec" -}}
{{- $root := first . }}
{{- $values := get $root.Values (last .) -}}
serviceAccountName: {{ include "inferlane.name" $root }}-{{ last . }}
enableServiceLinks: false
imagePullSecrets: {{- toYaml $root.Values.image.pullSecrets | nindent 2 }}
securityContext: {{- include "inferlane.podSecurityContext" . | nindent 2 }}
priorityClassName: {{ $values.priorityClassName | quote }}
nodeSelector: {{- toYaml $values.nodeSelector | nindent 2 }}
tolerations: {{- toYaml $values.tolerations | nindent 2 }}
affinity: {{- toYaml $values.affinity | nindent 2 }}
{{- $spread := list }}
{{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
{{- $spread = append $spread (dict "topologyKey" .) }}
{{- end }}
{{- $own := dict "matchLabels" (include "inferlane.selector" . | fromYaml) }}
topologySpreadConstraints:
  {{- range $values.topologySpreadConstraints | default $spread }}
  {{- $defaults := dict "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway" }}
  {{- if not (hasKey . "labelSelector") }}
  {{- $_ := set $defaults "labelSelector" $own }}
  {{- end }}
  - {{ include "inferlane.overlay" (list $defaults .) | indent 4 | trim }}
  {{- end }}
{{- end }}

{{- define "inferlane.container" -}}
{{- $root := first . }}
{{- $image := $root.Values.image -}}
name: {{ last . }}
{{- if $image.digest }}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else }}
image: {{ printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{- include "inferlane.securityContext" . | nindent 2 }}
resources: {{- toYaml (get $root.Values (last .)).resources | nindent 2 }}
{{- end }}

{{- define "inferlane.serviceAccount" -}}
apiVersion: v1
kind: ServiceAccount
{{ include "inferlane.metadata" (append . (last .)) }}
  {{- with ((get (first .).Values (last .)).serviceAccount).annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "inferlane.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "inferlane.metadata" (append . (last .)) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "inferlane.selector" . | nindent 6 }}
{{- end }}
