{{- $name := include "taod.name" . -}}
{{- $postgres := .Values.database.existingSecret -}}
{{- if and (gt (int .Values.replicas) 1) (not $postgres) -}}
{{- fail "more than one replica needs Postgres: set database.existingSecret" -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "taod.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: {{ if $postgres }}RollingUpdate{{ else }}Recreate{{ end }}
  selector:
    matchLabels: {{- include "taod.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "taod.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "taod.config" . | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      # A Service named taod would otherwise set TAOD_* variables.
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: taod
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # The server makes the state folder itself, so that it is its own and private.
          args: [serve, --listen, "0.0.0.0:8470", --data-dir, /data, --state-dir, /state/taod, --config, /etc/taod/taod.toml]
          env:
            - name: TAOD_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "taod.adminSecret" . | quote }}, key: key}
            - name: TAOD_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "taod.keySecret" . | quote }}, key: key}
            {{- if $postgres }}
            - name: TAOD_DATABASE
              valueFrom:
                secretKeyRef: {name: {{ $postgres | quote }}, key: url}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8470}
          startupProbe:
            httpGet: {path: /api/v1/health/liveness, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /api/v1/health/liveness, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /api/v1/health/readiness, port: http}
            timeoutSeconds: 10
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/taod, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: data
          persistentVolumeClaim: {claimName: {{ include "taod.dataClaim" . | quote }}}
        - name: state
          {{- if $postgres }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ .Values.state.existingClaim | default (printf "%s-state" $name) | quote }}}
          {{- end }}
        - name: tmp
          emptyDir: {}
