# Moves the services of compose.yaml to an H100 or H200: COMPOSE_FILE=compose.yaml:compose.cuda.yaml
x-cuda: &cuda
  image: tonic:cuda
  build: { target: cuda }
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

services:
  train: *cuda
  export: *cuda
  serve: *cuda
