{{- define "taod.name" -}}
{{- ternary .Release.Name (printf "%s-taod" .Release.Name) (contains "taod" .Release.Name) | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "taod.selector" -}}
app.kubernetes.io/name: taod
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "taod.labels" -}}
{{ include "taod.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "taod.dataClaim" -}}
{{- .Values.data.existingClaim | default (printf "%s-data" (include "taod.name" .)) -}}
{{- end -}}

{{- define "taod.keySecret" -}}
{{- .Values.secretKey.existingSecret | default (printf "%s-secret-key" (include "taod.name" .)) -}}
{{- end -}}

{{- define "taod.adminSecret" -}}
{{- .Values.adminKey.existingSecret | default (printf "%s-admin" (include "taod.name" .)) -}}
{{- end -}}

{{/* Helm reads every number in a values file as a float, and TOML would then get 8.0 for 8. */}}
{{- define "taod.config" -}}
{{- $pool := merge (dict "executor" "kubernetes" "namespace" .Release.Namespace "claim" (include "taod.dataClaim" .)) (deepCopy .Values.pool) -}}
{{- $config := merge (deepCopy .Values.config) (dict "default_pool" "k8s" "pools" (dict "k8s" $pool)) -}}
{{- regexReplaceAll "(?m)( = -?[0-9]+)\\.0$" (toToml $config) "${1}" -}}
{{- end -}}
