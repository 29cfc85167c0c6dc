# The API, PostgreSQL and a Dask cluster. docs/deployment.md says how to make the three secrets.
name: whyphi

x-whyphi: &whyphi
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  api:
    <<: *whyphi
    environment:
      WHYPHI_ADMIN_KEY: ${WHYPHI_ADMIN_KEY:?make one with openssl rand -hex 32}
      WHYPHI_SIGNING_KEY: ${WHYPHI_SIGNING_KEY:?make one with openssl rand -hex 32}
      WHYPHI_DATABASE_URL: postgresql://whyphi:${POSTGRES_PASSWORD:?make one with openssl rand -hex 32}@postgres/whyphi
      WHYPHI_DASK_ADDRESS: tcp://scheduler:8786
      WHYPHI_WORKERS: ${WHYPHI_WORKERS:-2}
      WHYPHI_JOB_WORKERS: ${WHYPHI_JOB_WORKERS:-2}
      # Dask's workers get these from the API, with each task.
      WHYPHI_REMOTE_HOSTS: ${WHYPHI_REMOTE_HOSTS:-}
      WHYPHI_REMOTE_CREDENTIALS: ${WHYPHI_REMOTE_CREDENTIALS:-}
    ports: ["${PUBLISH_AT:-127.0.0.1:8000}:8000"]
    volumes:
      - api:/data  # the latest checkpoint, which shows if the store loses records
      - environments:/environments
    networks: [outside, store, cluster, models]
    stop_grace_period: 35s
    depends_on:
      postgres: {condition: service_healthy}
      scheduler: {condition: service_started}

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: whyphi
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?make one with openssl rand -hex 32}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [store]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, whyphi]
      interval: 5s
      retries: 20

  scheduler:
    <<: *whyphi
    command: [dask, scheduler, --no-dashboard]
    networks: [cluster]
    healthcheck: {disable: true}

  worker:
    <<: *whyphi
    # With no --host, a worker takes tasks only on the network on which it reaches the scheduler.
    command: >-
      dask worker tcp://scheduler:8786 --nworkers 1 --nthreads 1 --no-dashboard
      --memory-limit ${WORKER_MEMORY:-4GiB}
    networks: [cluster, models]
    healthcheck: {disable: true}
    volumes: ["environments:/environments"]  # shared, so that each is built once
    deploy: {replicas: "${WHYPHI_JOB_WORKERS:-2}"}
    depends_on: [scheduler]

# Dask runs whatever it is sent, so nothing but the API can reach it.
networks:
  outside: {}
  models: {}  # the workers' way out to remote models. A model server's container can join it
  store: {internal: true}
  cluster: {internal: true}

volumes:
  api: {}
  environments: {}
  postgres: {}
