# Copy .env.example to .env and fill it in, then: docker compose up --build --detach
name: modelkiln

x-settings: &settings
  MODELKILN_DATABASE_URL: postgresql://modelkiln:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/modelkiln
  MODELKILN_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  MODELKILN_STORAGE_URL: s3://modelkiln:${STORAGE_SECRET:?set it in .env}@modelkiln?endpoint=http://storage:8333
  MODELKILN_SECRET_KEY: ${MODELKILN_SECRET_KEY:-}
  MODELKILN_PUBLIC_URL: ${MODELKILN_PUBLIC_URL:-}
  MODELKILN_ALLOWED_HOSTS: ${MODELKILN_ALLOWED_HOSTS:-}
  MODELKILN_CA_FILE: ${CA_FILE:+/etc/modelkiln/ca.pem}
  HTTP_PROXY: ${OUTGOING_PROXY:-}
  HTTPS_PROXY: ${OUTGOING_PROXY:-}
  NO_PROXY: storage,${OUTGOING_NO_PROXY:-}
  MODELKILN_CONCURRENCY: ${MODELKILN_CONCURRENCY:-}
  MODELKILN_RETENTION_DAYS: ${MODELKILN_RETENTION_DAYS:-}
  MODELKILN_ALLOW_UNCONFINED: ${MODELKILN_ALLOW_UNCONFINED:-}
  MODELKILN_PLUGINS: ${MODELKILN_PLUGINS:-}

# Landlock and seccomp need no capability, and Docker's default profile allows both.
x-ours: &ours
  environment: *settings
  volumes: ["${CA_FILE:-/dev/null}:/etc/modelkiln/ca.pem:ro"]
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *ours
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    api: { condition: service_healthy }

x-often: &often
  interval: 5s
  timeout: 5s
  start_period: 90s

services:
  api:
    <<: *ours
    build: { context: ., target: api }
    restart: unless-stopped
    environment:
      <<: *settings
      MODELKILN_ADMIN_KEY: ${MODELKILN_ADMIN_KEY:?set it in .env}
      # A proxy on the host connects from this network's gateway.
      FORWARDED_ALLOW_IPS: ${TRUSTED_PROXIES:-${SUBNET:-172.29.86.0/24}}
    ports: ["${API_ADDRESS:-127.0.0.1:8000}:8000"]
    depends_on:
      migrate: { condition: service_completed_successfully }
      redis: { condition: service_healthy }

  migrate:
    <<: *ours
    build: { context: ., target: api }
    command: [migrate, --create-bucket]
    healthcheck: { disable: true }
    depends_on:
      postgres: { condition: service_healthy }
      storage: { condition: service_healthy }

  worker:
    <<: *worker
    build: { context: ., target: worker, args: { EXTRAS: "${WORKER_EXTRAS:-}" } }
    command: [worker, --json, --pool, "${WORKER_POOL:-default}"]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      target: worker
      args:
        TENSORRT: ${GPU_TENSORRT:-tensorrt}
        TENSORRT_VERSION: ${GPU_TENSORRT_VERSION:-}
    command: [worker, --json, --pool, "${GPU_POOL:-gpu}"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: modelkiln
      POSTGRES_DB: modelkiln
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *often
      # By TCP: the image's first, temporary server listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=modelkiln]

  redis:
    image: redis:7-bookworm
    restart: unless-stopped
    # It keeps nothing on disk, since a message that is lost is sent again.
    command: [redis-server, --port, "6379", --bind, 0.0.0.0, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      <<: *often
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  storage:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    stop_grace_period: 30s
    command:
      - server
      - -dir=/data
      # The master, the volume server and the filer ask for no key, so they stay on loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    environment:
      AWS_ACCESS_KEY_ID: modelkiln
      AWS_SECRET_ACCESS_KEY: ${STORAGE_SECRET:?set it in .env}
    volumes: ["storage:/data"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

networks:
  default:
    ipam:
      config: [{ subnet: "${SUBNET:-172.29.86.0/24}" }]

volumes:
  postgres:
  storage:
