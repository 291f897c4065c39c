# taod inside NVIDIA's training image, on three MIG slices of a DGX. It runs three jobs at once, one on each slice.
#
#   cp "$(deploy/build-static.sh)" deploy/compose-mig/taod
#   TAOD_ADMIN_KEY=... docker compose -f deploy/compose-mig/compose.yaml up -d
#
# Jobs are processes in this container, so they end when it does.
services:
  taod:
    image: ${TAO_IMAGE:-nvcr.io/nvidia/tao/tao-toolkit:5.0.0-tf1.15.5}
    # Through bash, which runs the image's start-up: that turns on CUDA's forward compatibility for an older driver.
    entrypoint: [/bin/bash, -c, exec /usr/local/bin/taod serve]
    init: true
    restart: unless-stopped
    runtime: nvidia
    environment:
      # GPU:slice, or the UUIDs that `nvidia-smi -L` prints.
      NVIDIA_VISIBLE_DEVICES: ${MIG_SLICES:-2:0,3:1,5:1}
      TAOD_ADMIN_KEY: ${TAOD_ADMIN_KEY:?choose a key of at least 16 characters}
      TAOD_CONFIG: /etc/taod.toml
      TAOD_DATA_DIR: /data
      TAOD_STATE_DIR: /state
      TAOD_LISTEN: 0.0.0.0:8470
    ports:
      - 127.0.0.1:8470:8470
    shm_size: 16g
    ulimits:
      memlock: -1
      stack: 67108864
    volumes:
      - ./taod:/usr/local/bin/taod:ro
      - ./taod.toml:/etc/taod.toml:ro
      - data:/data
      - state:/state

volumes:
  data:
  state:
