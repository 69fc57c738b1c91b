{{/* The listener ports as a sorted JSON list. It is empty while the Gateway API is off. */}}
{{- define "inferlane.gatewayPorts" -}}
{{- $api := .Values.router.gatewayApi | default dict }}
{{- if and $api.inferenceExtension (not $api.enabled) }}
{{- fail "router.gatewayApi.inferenceExtension needs router.gatewayApi.enabled" }}
{{- end }}
{{- $padded := list }}
{{- if $api.enabled }}
{{- range append ($api.ports | default list) 8080 }}
{{- if has (int .) (list 9090 15000) }}
{{- fail (printf "router.gatewayApi.ports: %d is the router's metrics or debug port" (int .)) }}
{{- end }}
{{- if and (eq (int .) (int $.Values.router.service.port)) (ne (int .) 8080) }}
{{- fail (printf "router.gatewayApi.ports: %d is router.service.port too; set that to 8080" (int .)) }}
{{- end }}
{{- $padded = append $padded (printf "%05d" (int .)) }}
{{- end }}
{{- end }}
{{- $ports := list }}
{{- range $padded | uniq | sortAlpha }}
{{- $ports = append $ports (atoi .) }}
{{- end }}
{{- toJson $ports }}
{{- end }}

{{/* Not empty if the router creates the default GatewayClass and Gateway. */}}
{{- define "inferlane.makesDefaultGateway" -}}
{{- $api := .Values.router.gatewayApi | default dict }}
{{- if and $api.enabled (has ($api.controllerName | default "") (list "" "volcano.sh/kthena-router")) }}true{{ end }}
{{- end }}
