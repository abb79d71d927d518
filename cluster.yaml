# An autoscaling GPU cluster on AWS. Replace each FILL-IN, then from the checkout: ray up cluster.yaml
cluster_name: kgc-ray
max_workers: 8
idle_timeout_minutes: 5
# `ray up` makes a token in ~/.ray/auth_token and copies it to every node. Its security group admits SSH alone.
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      # Your region's "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)".
      ImageId: &image ami-FILL-IN
      # Its role needs EC2, the bucket, and iam:PassRole on itself, with which the head starts workers.
      IamInstanceProfile: &profile {Name: FILL-IN}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

file_mounts:
  ~/kgc-ray: .
cluster_synced_files: []
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  # Shared storage: LLM responses, checkpoints and models all live under KGC_RUNS.
  - |
    printf '%s\n' 'export KGC_RUNS=s3://FILL-IN/runs' 'export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token' \
      '. ~/venv/bin/activate' > ~/.kgc-ray
  # The image has Python 3.12, so uv supplies 3.14.
  - test -d ~/uv || (sudo apt-get update && sudo apt-get install -y python3-venv && python3 -m venv ~/uv)
  - test -e ~/venv/bin/python3.14 || (~/uv/bin/pip install uv && ~/uv/bin/uv venv --clear --seed --python 3.14 ~/venv)
  - grep -q '\.kgc-ray' ~/.bashrc || echo '. ~/.kgc-ray' >> ~/.bashrc
  # Every node needs the same Ray; vLLM pins the rest.
  - cd ~/kgc-ray && ~/venv/bin/pip install -e '.[gpu]' boto3 "$(grep '^ray==' constraints.txt)"

# Started in the checkout, so that submitted jobs find jobs/.
head_start_ray_commands:
  - . ~/.kgc-ray && ray stop
  - >-
    . ~/.kgc-ray && cd ~/kgc-ray && ulimit -n 65536 &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - . ~/.kgc-ray && ray stop
  - . ~/.kgc-ray && cd ~/kgc-ray && ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379
