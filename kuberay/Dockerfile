# From the checkout: docker build -f kuberay/Dockerfile -t FILL-IN/kgc-ray .
# The wheels bring CUDA with them. vLLM compiles kernels, and KubeRay's probes call wget.
FROM python:3.14-slim
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*
WORKDIR /kgc-ray
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY kgc_ray kgc_ray
COPY jobs jobs
RUN pip install --no-cache-dir '.[gpu]' "$(grep '^ray==' constraints.txt)"
ENV RAY_USAGE_STATS_ENABLED=0
