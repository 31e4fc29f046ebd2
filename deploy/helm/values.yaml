image:
  # Required: the registry path that you pushed the image to.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  pullSecrets: []

replicas: 2

# One GPU per pod. For the CPU image set this to false.
gpu: true
# k3s and some others need "nvidia" here.
runtimeClassName: ""
# These fit a node with 4 vCPUs and 15 GB. The server stays within 80% of the memory limit, and
# rejects sessions beyond that.
resources:
  requests:
    cpu: "3"
    memory: 11Gi
  limits:
    memory: 11Gi
nodeSelector: {}
tolerations: []

# Required: a token, a client CA, or `insecure`.
access:
  # A Secret whose key `tokens` holds the accepted bearer tokens, one per line.
  tokenSecret: ""
  # A Secret of type kubernetes.io/tls.
  tlsSecret: ""
  # Accept only client certificates issued by the `ca.crt` of tlsSecret.
  requireClientCert: false
  # Serve anyone who can reach the port.
  insecure: false

# Any other `siamfast serve` setting, such as SIAMFAST_MAX_SESSIONS: 200.
env: {}

shutdown:
  # A terminating pod keeps serving this long, until the Service stops sending it connections.
  endpointDelaySeconds: 5
  # Then streams have this long to get their responses and snapshots.
  drainSeconds: 20

service:
  type: ClusterIP
  port: 50051

disruptionBudget:
  maxUnavailable: 1

# These need the Prometheus Operator, and the dashboard needs Grafana's sidecar.
monitoring:
  serviceMonitor: false
  alerts: false
  dashboard: false
  # Labels by which your Prometheus selects ServiceMonitors and rules.
  labels: {}

# Needs prometheus-adapter with the rule in docs/operations.md.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The mean fraction of time that a pod's engine is busy.
  engineBusy: 700m
