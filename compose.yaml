# Train, export and serve on a CPU. Add compose.cuda.yaml for a GPU. docs/deploying.md has the commands.
name: tonic

x-tonic: &tonic
  image: tonic:cpu
  build: { context: ., target: cpu }
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["work:/work"]

services:
  train:
    <<: *tonic
    profiles: [jobs]
    command: [train, --config, "${PRESET:-tiny}", --data, /data, --output-dir, "runs/${NAME:-model}"]
    volumes:
      - work:/work
      - { type: bind, source: "${DATA:-./data}", target: /data, read_only: true }
    # It saves a checkpoint before it stops.
    stop_grace_period: 5m

  export:
    <<: *tonic
    profiles: [jobs]
    command: [export, --checkpoint, "runs/${NAME:-model}", --quantize, fp8, --output-dir, "exports/${NAME:-model}"]

  # It refuses to start without TONIC_API_KEY, since other containers can reach it.
  serve:
    <<: *tonic
    command: [serve, "exports/${NAME:-model}", --host, 0.0.0.0]
    environment: [TONIC_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck: &health
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
      interval: 10s
      start_period: 10m
    # Replies under way have 30 seconds to finish.
    stop_grace_period: 40s

  # The same export in vLLM, which needs an NVIDIA GPU.
  vllm:
    profiles: [vllm]
    image: vllm/vllm-openai:v0.36.0
    command: ["/work/exports/${NAME:-model}", --served-model-name, "${NAME:-model}"]
    environment: { VLLM_API_KEY: "${TONIC_API_KEY:-}" }
    volumes: ["work:/work:ro"]
    ports: ["127.0.0.1:8001:8000"]
    shm_size: 4g
    healthcheck: *health
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  work:
