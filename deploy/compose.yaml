# Reads HEADRACE_API_KEY, REDIS_PASSWORD and GRAFANA_PASSWORD from deploy/.env; see docs/deployment.md.
# HEADRACE_API_KEY is the clients' variable, and holds one key. The server gets it as HEADRACE_API_KEYS.
name: headrace

x-settings: &settings
  HEADRACE_MODEL: ${HEADRACE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  HEADRACE_BRIDGE: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379
  HEADRACE_DRAIN_TIMEOUT: "30"
  HEADRACE_LOG_FORMAT: json

x-headrace: &headrace
  restart: unless-stopped
  stop_grace_period: 45s # drain_timeout and 15 s
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis: {condition: service_healthy}

services:
  nginx:
    image: nginxinc/nginx-unprivileged:1.28-alpine
    restart: unless-stopped
    stop_grace_period: 45s
    ports: ["8080:8080"]
    volumes:
      - ./nginx/headrace.conf:/etc/nginx/conf.d/default.conf:ro
      - ./nginx/gateway-compose.conf:/etc/nginx/conf.d/gateway.conf:ro
    depends_on:
      gateway: {condition: service_healthy}

  gateway:
    <<: *headrace
    build: {context: .., dockerfile: deploy/docker/gateway.Dockerfile}
    deploy: {replicas: 2}
    environment:
      <<: *settings
      HEADRACE_API_KEYS: ${HEADRACE_API_KEY:?set it in deploy/.env}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/live')"]
      interval: 10s
      timeout: 5s
      start_period: 30s

  engine:
    <<: *headrace
    build: {context: .., dockerfile: deploy/docker/cpu.Dockerfile}
    command: [engine, --probes, "127.0.0.1:8001"]
    environment:
      <<: *settings
      HF_TOKEN:
    volumes: ["cache:/cache"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8001/ready')"]
      interval: 10s
      timeout: 5s
      start_period: 1h # the first download

  redis:
    image: redis:7.2-alpine
    restart: unless-stopped
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 5m # reading its log

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/headrace-alerts.yml:/etc/prometheus/headrace-alerts.yml:ro
      - prometheus:/prometheus
    configs: [{source: targets, target: /etc/prometheus/headrace-targets.yml}]
    secrets: [{source: api-key, target: /etc/prometheus/headrace-key}]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in deploy/.env}
    volumes:
      - ./grafana/headrace.json:/etc/grafana/dashboards/headrace.json:ro
      - grafana:/var/lib/grafana
    configs:
      - {source: datasources, target: /etc/grafana/provisioning/datasources/headrace.yml}
      - {source: dashboards, target: /etc/grafana/provisioning/dashboards/headrace.yml}

configs:
  targets:
    content: |
      - targets: ["gateway:8000"]
  datasources:
    content: |
      apiVersion: 1
      datasources: [{name: Prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090", isDefault: true}]
  dashboards:
    content: |
      apiVersion: 1
      providers: [{name: headrace, type: file, options: {path: /etc/grafana/dashboards}}]

secrets:
  api-key: {environment: HEADRACE_API_KEY}

volumes:
  cache:
  grafana:
  prometheus:
  redis:
