{{/* Not empty if protectMetrics is set and authentication may be on, which adds tenant labels to router metrics. */}}
{{- define "inferlane.protectsMetrics" -}}
{{- $router := .Values.router }}
{{- $auth := or (($router.config).auth).apiKeysFile (($router.config).auth).jwksUri $router.apiKeysSecret }}
{{- range $router.extraArgs }}
{{- $auth = or $auth (regexMatch "^--config(=|$)" .) }}
{{- end }}
{{- if and $auth (ne (toString (.Values.networkPolicy).protectMetrics) "false") }}true{{ end }}
{{- end }}

{{/* The peers that may scrape a component, as the `from` of a rule. Takes (list $ COMPONENT). */}}
{{- define "inferlane.scrapers" -}}
{{- $root := first . }}
{{- if ($root.Values.networkPolicy).scrapers }}
{{- toYaml $root.Values.networkPolicy.scrapers }}
{{- else if and (eq (last .) "router") (include "inferlane.protectsMetrics" $root) -}}
- namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: monitoring}
- podSelector:
    matchLabels: {app.kubernetes.io/name: prometheus}
{{- else -}}
- namespaceSelector: {}
{{- end }}
{{- end }}
