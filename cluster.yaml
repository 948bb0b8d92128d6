# A Ray cluster on AWS for serve_config.yaml. docs/deployment.md has the steps.
# Set the region and the ImageId, then run `ray up cluster.yaml` from this folder.
cluster_name: beamsplit
max_workers: 21
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # With no CPUs to offer, the head is given no replica.
    resources: {CPU: 0}
    labels: {beamsplit/node: head}
    node_config:
      InstanceType: m7i.xlarge
      # The wheels are built for CUDA 13, which needs NVIDIA driver 580 or later. Ray's default
      # image is too old; use the Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04).
      ImageId: &image ami-SET-ME
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}
  cpu:
    min_workers: 2
    max_workers: 6
    resources: {CPU: 8}
    labels: {beamsplit/node: cpu}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    # Every model at its max_replicas, and one more of each during an update.
    max_workers: 11
    resources: {CPU: 8, GPU: 1, "accelerator_type:L4": 1}
    labels: {beamsplit/node: gpu}
    node_config:
      InstanceType: g6.2xlarge # one 24 GB L4
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Throughput: 500}
    # An old driver fails the node here, before the long install. Do not give a node type its own
    # worker_setup_commands: they would replace setup_commands instead of adding to them.
    initialization_commands: &check-driver
      - >-
        driver=$(nvidia-smi --id=0 --query-gpu=driver_version --format=csv,noheader);
        test "${driver%%.*}" -ge 580 ||
        { echo "CUDA 13 needs NVIDIA driver 580 or later; found: ${driver:-none}"; exit 1; }
  # For a large model, with `accelerator_type: H100`. Raise max_workers to use it: these machines
  # are costly, and Ray would also start one for a small model once the type above has run out.
  gpu-8:
    min_workers: 0
    max_workers: 0
    resources: {CPU: 192, GPU: 8, "accelerator_type:H100": 1}
    labels: {beamsplit/node: gpu}
    node_config:
      InstanceType: p5.48xlarge # eight 80 GB H100s
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 1500, VolumeType: gp3, Throughput: 1000, Iops: 4000}
    initialization_commands: *check-driver

file_mounts:
  ~/beamsplit/LICENSE: LICENSE
  ~/beamsplit/README.md: README.md
  ~/beamsplit/beamsplit: beamsplit
  ~/beamsplit/deployments: deployments
  ~/beamsplit/graphs: graphs
  ~/beamsplit/pyproject.toml: pyproject.toml
  ~/beamsplit/constraints.txt: requirements/constraints.txt
  # BEAMSPLIT_API_KEYS and HF_TOKEN, as NAME=value lines.
  ~/secrets.env: ~/.config/beamsplit/secrets.env

setup_commands:
  - test -x ~/.local/bin/uv || curl -LsSf https://astral.sh/uv/install.sh | sh
  # Ray refuses a node whose Python differs from the head's, even by a patch release.
  - ~/.local/bin/uv venv --allow-existing --seed --python 3.11.18 ~/venv
  - >-
    cd ~/beamsplit && ~/.local/bin/uv pip install --python ~/venv --compile-bytecode
    --reinstall-package beamsplit -c constraints.txt '.[vllm]' boto3
  # Ray reads its flags as it is imported, so every shell gets them.
  - >-
    echo 'source ~/venv/bin/activate; set -a; source ~/secrets.env;
    RAY_SERVE_THROUGHPUT_OPTIMIZED=1
    RAY_SERVE_ENABLE_HA_PROXY=1
    RAY_SERVE_HAPROXY_BINARY_PATH=$HOME/beamsplit/deployments/haproxy.py
    RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=4200
    RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=600
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1
    RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE=1
    RAY_SERVE_CONTROL_LOOP_INTERVAL_S=0.25
    RAY_SERVE_METRICS_EXPORT_INTERVAL_MS=1000
    RAY_worker_niceness=0
    RAY_USAGE_STATS_ENABLED=0
    VLLM_NO_USAGE_STATS=1;
    set +a' > ~/beamsplit.sh
  - grep -q beamsplit.sh ~/.bashrc || echo 'source ~/beamsplit.sh' >> ~/.bashrc
head_setup_commands: []

# The launcher exports two variables of its own to these commands. OMP_NUM_THREADS=1 would hold
# each replica to one thread, and RAY_USAGE_STATS_ENABLED would override the value above.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; unset OMP_NUM_THREADS;
    ray start --head --port=6379 --metrics-export-port=8080 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; unset OMP_NUM_THREADS;
    ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
