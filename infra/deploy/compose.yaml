# Reads .env beside this file; env.example shows it. No secret has a default, and ports open on loopback only.
name: surefill

x-service: &service
  build:
    context: ../..
    dockerfile: infra/deploy/Dockerfile
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 20s
  ulimits:
    nofile: 65536
  logging:
    driver: local
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import os, urllib.request as r; r.urlopen('http://127.0.0.1:' + os.environ['PORT'] + '/healthz')
    interval: 10s
    timeout: 5s
    start_period: 60s

x-settings: &settings
  RPC_URL: ${RPC_URL:?}
  CHAIN_ID: ${CHAIN_ID:?}
  MATCHING_ADDRESS: ${MATCHING_ADDRESS:?}
  TRADE_MODULE_ADDRESS: ${TRADE_MODULE_ADDRESS:?}
  DATABASE_URL: postgresql://surefill:${POSTGRES_PASSWORD:?}@postgres/surefill
  API_TOKEN: ${API_TOKEN:?}
  OPERATOR_TOKENS: ${OPERATOR_TOKENS:?}
  ALERT_WEBHOOK_URL: ${ALERT_WEBHOOK_URL:-}

services:
  executor:
    <<: *service
    command: [executor]
    # All of .env, so that any setting works. The matcher faces traders, and is given no key.
    env_file: .env
    environment:
      <<: *settings
      HOST: 0.0.0.0
      PORT: 8081
    ports: ["127.0.0.1:8081:8081"]
    depends_on:
      postgres: {condition: service_healthy}

  matcher:
    <<: *service
    command: [matcher]
    environment:
      <<: *settings
      PORT: 8080
      EXECUTOR_URL: http://executor:8081
      EXECUTOR_MANAGER_DATA: ${EXECUTOR_MANAGER_DATA:-}
      MARKETS_FILE: /etc/surefill/markets.toml
    configs:
      - {source: markets, target: /etc/surefill/markets.toml}
    ports: ["127.0.0.1:8080:8080"]
    depends_on:
      postgres: {condition: service_healthy}
      executor: {condition: service_started}

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: surefill
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    shm_size: 256m
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that sets up a new volume listens on its socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=surefill]
      interval: 2s
      start_period: 60s

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    cap_drop: [ALL]
    secrets: [api_token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

configs:
  markets:
    file: ./markets.toml

secrets:
  api_token:
    environment: API_TOKEN

volumes:
  postgres:
  prometheus:
