groups:
  - name: siamfast
    rules:
      - alert: SiamFastDown
        expr: absent(up{job="siamfast"} == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No SiamFAST replica is up.
      - alert: SiamFastFramesRefused
        expr: >-
          sum by (instance) (rate(siamfast_frames_total{outcome=~"overloaded|failed"}[5m]))
          / sum by (instance) (rate(siamfast_frames_total[5m])) > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over 1% of frames hit a limit or fail.
      - alert: SiamFastSlow
        expr: >-
          histogram_quantile(0.99,
          sum by (instance, le) (rate(siamfast_frame_latency_seconds_bucket[5m]))) > 0.32
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The 99th percentile of frame latency is over 320 ms.
      - alert: SiamFastSessionsNearLimit
        expr: siamfast_sessions / siamfast_sessions_limit > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over 90% of --max-sessions are in use.
      - alert: SiamFastEngineFaults
        expr: increase(siamfast_engine_faults_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: The device ran out of memory, or a model step failed.
      - alert: SiamFastRestarting
        expr: changes(process_start_time_seconds{job="siamfast"}[30m]) > 2
        labels:
          severity: critical
        annotations:
          summary: A replica keeps restarting.
