{{/*
The values under `valkey`, with `own`, the address and the Secret set if the bundled Valkey is deployed.

`helm upgrade --reuse-values` hides this chart's values.yaml, and a value left blank removes its default,
so the defaults are repeated here.
*/}}
{{- define "inferlane.valkey" -}}
{{- $valkey := deepCopy (.Values.valkey | default (dict "enabled" false)) }}
{{- $router := .Values.router }}
{{- $resources := dict "requests" (dict "cpu" "100m" "memory" "64Mi") "limits" (dict "memory" "256Mi") }}
{{- $defaults := dict "enabled" "auto" "port" 6379 "passwordSecret" dict "image" "valkey/valkey:9.0-alpine" "maxMemory" "128mb" "resources" $resources }}
{{- range $name, $default := $defaults }}
{{- if not (hasKey $valkey $name) }}
{{- $_ := set $valkey $name $default }}
{{- end }}
{{- end }}
{{- $_ := set $valkey "persistence" ($valkey.persistence | default dict) }}
{{- $_ := set $valkey.persistence "enabled" (ne (toString $valkey.persistence.enabled) "false") }}
{{- range $name := list "nodeSelector" "tolerations" }}
{{- $_ := set $valkey $name (get $valkey $name | default (index $router $name)) }}
{{- end }}

{{- $another := or $valkey.tls $valkey.passwordSecret.name }}
{{- range $router.env }}
{{- $another = or $another (hasPrefix "REDIS_" .name) }}
{{- end }}
{{- $enabled := toString $valkey.enabled }}
{{- if and (not $valkey.host) (or (eq $enabled "true") (and (eq $enabled "auto") (not $another))) }}
{{- if $valkey.tls }}
{{- fail "valkey.tls needs valkey.host: the bundled Valkey does not serve TLS" }}
{{- end }}
{{- $name := printf "%s-valkey" (include "inferlane.name" .) }}
{{- $_ := set $valkey "own" true }}
{{- $_ := set $valkey "host" (printf "%s.%s.svc" $name .Release.Namespace) }}
{{- if not $valkey.passwordSecret.name }}
{{- $_ := set $valkey "passwordSecret" (dict "name" $name "key" "password") }}
{{- $_ := set $valkey "ownSecret" true }}
{{- end }}
{{- end }}
{{- toYaml $valkey }}
{{- end }}
