# Redis and an aggregator for one machine: `docker compose up --build --wait`.
# Workers reach it at runfold's default URL, redis://127.0.0.1:6379/0. See docs/deploy.md.
name: runfold

services:
  redis:
    image: redis:8
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
      - --maxmemory-policy
      - noeviction
    ports:
      # Loopback only, since this server has no password.
      - 127.0.0.1:${REDIS_PORT:-6379}:6379
    volumes:
      - redis-data:/data
    healthcheck:
      # -e makes an error reply, such as LOADING, a failure.
      test: [CMD, redis-cli, -e, ping]
      interval: 5s
      timeout: 3s
      start_period: 60s
    restart: unless-stopped

  aggregator:
    build:
      context: .
      dockerfile: deploy/Dockerfile
    environment:
      RUNFOLD_URL: redis://redis:6379/0
      RUNFOLD_HISTORY: /history
    volumes:
      - history:/history
    depends_on:
      redis:
        condition: service_healthy
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  history:
  redis-data:
