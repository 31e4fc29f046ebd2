services:
  siamfast:
    image: siamfast:cuda
    build:
      args: {VARIANT: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
