{{- range $role := list "data" "state" }}
{{- $volume := get $.Values $role }}
{{- if not (or $volume.existingClaim (and (eq $role "state") $.Values.database.existingSecret)) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "taod.name" $ }}-{{ $role }}
  labels: {{- include "taod.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $volume.accessMode | default "ReadWriteOnce" }}]
  {{- with $volume.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ $volume.size | quote }}
{{- end }}
{{- end }}
