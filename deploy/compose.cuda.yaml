# On top of compose.yaml: one engine with all of the host's GPUs. HEADRACE_REPLICAS times HEADRACE_TENSOR_PARALLEL work.
services:
  engine:
    build: {dockerfile: deploy/docker/cuda.Dockerfile}
    shm_size: 1g # for NCCL
    environment:
      HEADRACE_DEVICE: cuda
      HEADRACE_REPLICAS:
      HEADRACE_TENSOR_PARALLEL:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
