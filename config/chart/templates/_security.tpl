{{/*
Security contexts: defaults that meet the restricted Pod Security Standard, merged with the user's values.
The defaults are not in values.yaml, where `helm upgrade --reuse-values` would hide them.
Each takes (list $ COMPONENT).
*/}}

{{- define "inferlane.podSecurityContext" -}}
{{- $context := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- if eq (last .) "valkey" }}
{{- $_ := set $context "runAsUser" 999 }}
{{- end }}
{{- $given := (get (first .).Values (last .)).podSecurityContext | default dict }}
{{- $context = include "inferlane.overlay" (list $context $given) | fromYaml }}
{{- /* Makes the volume writable. A cluster that assigns the user assigns this group too. */}}
{{- if and (eq (last .) "valkey") $context.runAsUser (not (hasKey $given "fsGroup")) }}
{{- $_ := set $context "fsGroup" $context.runAsUser }}
{{- end }}
{{- /* Lets a non-root process bind a privileged listener port, such as 443. */}}
{{- $sysctl := dict "name" "net.ipv4.ip_unprivileged_port_start" "value" "0" }}
{{- $ports := include "inferlane.gatewayPorts" (first .) | fromJsonArray }}
{{- if and (eq (last .) "router") $ports (lt (int (first $ports)) 1024) (not (contains $sysctl.name (toJson $context))) }}
{{- $_ := set $context "sysctls" (append ($context.sysctls | default list) $sysctl) }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{- define "inferlane.securityContext" -}}
{{- $context := dict "readOnlyRootFilesystem" true "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
{{- include "inferlane.overlay" (list $context (get (first .).Values (last .)).securityContext) }}
{{- end }}

{{/*
Takes (list DEFAULTS GIVEN). As with Helm's own defaults, mappings merge and a null removes. So does "",
because Helm 4 drops a null from a parent chart's values.yaml, and Helm 3 from the values that it reuses.
*/}}
{{- define "inferlane.overlay" -}}
{{- $result := first . }}
{{- range $name, $value := last . }}
{{- if or (kindIs "invalid" $value) (eq (toString $value) "") }}
{{- $_ := unset $result $name }}
{{- else if and (kindIs "map" $value) (hasKey $result $name) }}
{{- $_ := set $result $name (include "inferlane.overlay" (list (get $result $name) $value) | fromYaml) }}
{{- else }}
{{- $_ := set $result $name $value }}
{{- end }}
{{- end }}
{{- toYaml $result }}
{{- end }}
