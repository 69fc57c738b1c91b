{{/* The memory and the volume of the bundled Valkey. */}}

{{/* Takes a Kubernetes quantity, or a size in Valkey's notation. Returns the size in bytes. */}}
{{- define "inferlane.bytes" -}}
{{- $suffix := regexFind "[A-Za-z]*$" (toString .) }}
{{- $factors := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "kb" 1024 "mb" 1048576 "gb" 1073741824 }}
{{- if not (hasKey $factors $suffix) }}
{{- fail (printf "%v is not a size such as 256Mi" .) }}
{{- end }}
{{- mulf (trimSuffix $suffix (toString .)) (get $factors $suffix) | int64 }}
{{- end }}

{{/* Takes the values under `valkey`. The rest of the limit is for buffers and the fork that compacts the log. */}}
{{- define "inferlane.valkey.checkMemory" -}}
{{- with ((.resources).limits).memory }}
{{- $limit := include "inferlane.bytes" . | int64 }}
{{- $maxMemory := include "inferlane.bytes" $.maxMemory | int64 }}
{{- if gt (mul $maxMemory 4) (mul $limit 3) }}
{{- fail (printf "valkey.maxMemory (%s) is above 75%% of valkey.resources.limits.memory (%v), so the pod could be OOM-killed: lower maxMemory, or raise the limit" $.maxMemory .) }}
{{- end }}
{{- end }}
{{- end }}

{{/* The pod's volume. Takes $. */}}
{{- define "inferlane.valkey.volume" -}}
{{- $persistence := (include "inferlane.valkey" . | fromYaml).persistence -}}
name: data
{{- if $persistence.enabled }}
persistentVolumeClaim:
  claimName: {{ $persistence.existingClaim | default (printf "%s-valkey" (include "inferlane.name" .)) | quote }}
{{- else }}
emptyDir: {}
{{- end }}
{{- end }}

{{/*
The address of the running Valkey if this upgrade moves it to another volume, or if an earlier such
upgrade has not finished. Otherwise empty, as it always is under `helm template`. Takes $.
*/}}
{{- define "inferlane.valkey.migrationSource" -}}
{{- $name := printf "%s-valkey" (include "inferlane.name" .) }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace $name }}
{{- $volume := include "inferlane.valkey.volume" $ | fromYaml }}
{{- $sameVolume := has $volume (.spec.template.spec.volumes | default list) }}
{{- $status := .status | default dict }}
{{- $rolledOut := and (eq (int $status.observedGeneration) (int .metadata.generation)) (eq (int $status.replicas) (int $status.updatedReplicas)) }}
{{- if or (not $sameVolume) (and (eq .spec.strategy.type "RollingUpdate") (not $rolledOut)) }}
{{- dig "spec" "clusterIP" "" (lookup "v1" "Service" $.Release.Namespace $name) }}
{{- end }}
{{- end }}
{{- end }}
