# SIAMFAST_TOKEN=... docker compose -f deploy/compose/compose.yaml up
# For a GPU, add `-f deploy/compose/gpu.yaml`. Every port is published on loopback only.
name: siamfast
services:
  siamfast:
    image: siamfast:cpu
    build:
      context: ../..
      args: {VARIANT: cpu}
    environment:
      SIAMFAST_TOKEN: ${SIAMFAST_TOKEN:?set SIAMFAST_TOKEN to the token that clients will send}
    ports: ["127.0.0.1:50051:50051"]
    read_only: true
    tmpfs: [/tmp]
    restart: unless-stopped
    # Longer than --drain-timeout-s.
    stop_grace_period: 25s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../helm/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Anonymous read-only access, and no admin account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/siamfast.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ../helm/monitoring/dashboard.json:/etc/grafana/siamfast.json:ro
