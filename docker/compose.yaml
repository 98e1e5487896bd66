# Four workers, one per GPU. For another number, which must divide 768, change ZCH_WORLD_SIZE
# and the list of services. docs/workers.md describes the variables.
x-environment: &environment
  ZCH_WORLD_SIZE: "4"
  ZCH_TOKEN: ${ZCH_TOKEN:?set it to a long random string}
  ZCH_CHECKPOINT: ${ZCH_CHECKPOINT:-}
  ZCH_METRICS_PORT: "9090"

# There is no restart policy: without ZCH_JOURNAL, a worker that restarts alone has lost its rows.
x-worker: &worker
  image: zch:cuda
  # The name is not ours on any registry.
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  # With the host's /dev/shm, trainers on this machine get their rows through shared memory.
  ipc: host
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["${CHECKPOINTS:?set it to the absolute path of a directory}:/checkpoints:ro"]

services:
  worker-0:
    <<: *worker
    environment: {<<: *environment, ZCH_RANK: "0"}
    ports: ["${PUBLISH_ON:-127.0.0.1}:50051:50051", "127.0.0.1:9090:9090"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  worker-1:
    <<: *worker
    environment: {<<: *environment, ZCH_RANK: "1"}
    ports: ["${PUBLISH_ON:-127.0.0.1}:50052:50051", "127.0.0.1:9091:9090"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
  worker-2:
    <<: *worker
    environment: {<<: *environment, ZCH_RANK: "2"}
    ports: ["${PUBLISH_ON:-127.0.0.1}:50053:50051", "127.0.0.1:9092:9090"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["2"], capabilities: [gpu]}]
  worker-3:
    <<: *worker
    environment: {<<: *environment, ZCH_RANK: "3"}
    ports: ["${PUBLISH_ON:-127.0.0.1}:50054:50051", "127.0.0.1:9093:9090"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["3"], capabilities: [gpu]}]
