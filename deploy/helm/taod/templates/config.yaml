apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "taod.name" . }}
  labels: {{- include "taod.labels" . | nindent 4 }}
data:
  taod.toml: | {{- include "taod.config" . | nindent 4 }}
{{- if not .Values.adminKey.existingSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "taod.adminSecret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "taod.adminSecret" . }}
  labels: {{- include "taod.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  key: {{ dig "data" "key" (randAlphaNum 40 | b64enc) $earlier | quote }}
{{- end }}
