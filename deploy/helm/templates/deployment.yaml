{{- $access := .Values.access }}
{{- if not (or $access.tokenSecret $access.requireClientCert $access.insecure) }}
{{- fail "set access.tokenSecret, access.requireClientCert or access.insecure" }}
{{- end }}
{{- if and $access.requireClientCert (not $access.tlsSecret) }}
{{- fail "access.requireClientCert needs access.tlsSecret" }}
{{- end }}
{{- $env := dict "SIAMFAST_DRAIN_TIMEOUT_S" .Values.shutdown.drainSeconds "SIAMFAST_INSECURE" $access.insecure }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end }}
{{- if $access.tokenSecret }}
{{- $_ := set $env "SIAMFAST_TOKEN_FILE" "/secrets/tokens/tokens" }}
{{- end }}
{{- if $access.tlsSecret }}
{{- $_ := set $env "SIAMFAST_TLS_CERT" "/secrets/tls/tls.crt" }}
{{- $_ := set $env "SIAMFAST_TLS_KEY" "/secrets/tls/tls.key" }}
{{- end }}
{{- if $access.requireClientCert }}
{{- $_ := set $env "SIAMFAST_TLS_CLIENT_CA" "/secrets/tls/ca.crt" }}
{{- end }}
{{- $secrets := dict "tokens" $access.tokenSecret "tls" $access.tlsSecret }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "siamfast.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate:
      # An update uses a free GPU if there is one, but does not require it.
      maxSurge: 1
      maxUnavailable: {{ if gt (int .Values.replicas) 1 }}1{{ else }}0{{ end }}
  selector:
    matchLabels:
      {{- include "siamfast.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "siamfast.selector" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # Service links would inject SIAMFAST_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.endpointDelaySeconds .Values.shutdown.drainSeconds 5 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: siamfast
          image: "{{ required "set image.repository" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          env:
            {{- range $name, $value := mergeOverwrite $env .Values.env }}
            - name: {{ $name }}
              {{- /* toJson, because `quote` alone writes a large number as 1e+09. */}}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9090
          # Kubernetes' gRPC probes do not support TLS.
          startupProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          # The server exits when its device hangs. This probe detects a hung process.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.shutdown.endpointDelaySeconds | quote }}]
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $secrets }}{{ if $secret }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}{{ end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range $name, $secret := $secrets }}{{ if $secret }}
        - name: {{ $name }}
          secret:
            secretName: {{ $secret | quote }}
            defaultMode: 288 # 0440
        {{- end }}{{ end }}
