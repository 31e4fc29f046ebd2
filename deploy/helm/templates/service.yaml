apiVersion: v1
kind: Service
metadata:
  {{- include "siamfast.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "siamfast.selector" . | nindent 4 }}
  # Metrics have no access control, so this Service, which may be public, omits them.
  ports:
    - name: grpc
      port: {{ .Values.service.port }}
      targetPort: grpc
---
# Its name resolves to every ready pod, so that the SDK or a proxy can balance sessions across them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "siamfast.name" . }}-pods
  labels:
    {{- include "siamfast.selector" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "siamfast.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: 50051
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "siamfast.name" . }}-metrics
  labels:
    {{- include "siamfast.selector" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "siamfast.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 9090
      targetPort: metrics
