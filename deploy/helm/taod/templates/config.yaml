apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "taod.name" . }}
  labels: {{- include "taod.labels" . | nindent 4 }}
data:
  taod.toml: | {{- include "taod.config" . | nindent 4 }}
{{- range $name, $settings := dict (include "taod.adminSecret" .) .Values.adminKey (include "taod.keySecret" .) .Values.secretKey }}
{{- if not $settings.existingSecret }}
{{- $earlier := lookup "v1" "Secret" $.Release.Namespace $name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "taod.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  key: {{ dig "data" "key" (randAlphaNum 40 | b64enc) $earlier | quote }}
{{- end }}
{{- end }}
