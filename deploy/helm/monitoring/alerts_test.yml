# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: each alert fires for the sick replica and not for the well one
    interval: 1m
    input_series:
      - {series: 'up{job="siamfast", instance="well"}', values: 1x20}
      - {series: 'siamfast_frames_total{instance="well", outcome="tracked"}', values: 0+1000x20}
      - {series: 'siamfast_frames_total{instance="well", outcome="invalid"}', values: 0+500x20}
      - {series: 'siamfast_frames_total{instance="well", outcome="overloaded"}', values: 0+1x20}
      - {series: 'siamfast_frames_total{instance="sick", outcome="tracked"}', values: 0+1000x20}
      - {series: 'siamfast_frames_total{instance="sick", outcome="overloaded"}', values: 0+50x20}
      - {series: 'siamfast_frame_latency_seconds_bucket{instance="well", le="0.32"}', values: 0+100x20}
      - {series: 'siamfast_frame_latency_seconds_bucket{instance="well", le="+Inf"}', values: 0+100x20}
      - {series: 'siamfast_frame_latency_seconds_bucket{instance="sick", le="0.32"}', values: 0+90x20}
      - {series: 'siamfast_frame_latency_seconds_bucket{instance="sick", le="0.64"}', values: 0+100x20}
      - {series: 'siamfast_frame_latency_seconds_bucket{instance="sick", le="+Inf"}', values: 0+100x20}
      - {series: 'siamfast_sessions{instance="well"}', values: 80x20}
      - {series: 'siamfast_sessions{instance="sick"}', values: 95x20}
      - {series: 'siamfast_sessions_limit{instance="well"}', values: 100x20}
      - {series: 'siamfast_sessions_limit{instance="sick"}', values: 100x20}
      - {series: 'siamfast_engine_faults_total{instance="well"}', values: 3x20}
      - {series: 'siamfast_engine_faults_total{instance="sick"}', values: 0+1x20}
      - {series: 'process_start_time_seconds{job="siamfast", instance="well"}', values: 1x9 2x10}
      - {series: 'process_start_time_seconds{job="siamfast", instance="sick"}', values: 1+1x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="SiamFastEngineFaults", instance="sick"}', value: 1}
          - {labels: '{alertname="SiamFastFramesRefused", instance="sick"}', value: 1}
          - {labels: '{alertname="SiamFastRestarting", instance="sick"}', value: 1}
          - {labels: '{alertname="SiamFastSessionsNearLimit", instance="sick"}', value: 1}
          - {labels: '{alertname="SiamFastSlow", instance="sick"}', value: 1}

  - name: the service is down only once every replica is
    interval: 1m
    input_series:
      - {series: 'up{job="siamfast", instance="a"}', values: 0x10}
      - {series: 'up{job="siamfast", instance="b"}', values: 1x4 0x5}
    alert_rule_test:
      - {alertname: SiamFastDown, eval_time: 4m, exp_alerts: []}
      - alertname: SiamFastDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No SiamFAST replica is up.}
