apiVersion: v2
name: siamfast
description: Real-time multi-object visual tracking over gRPC
type: application
version: 0.5.0
appVersion: 0.5.0
kubeVersion: ">=1.25.0-0"
