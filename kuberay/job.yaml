# Enriches FB15k-237 and trains on it, on a cluster that lasts as long as the job. See docs/ray.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kgc-train
spec:
  entrypoint: >-
    python /kgc-ray/jobs/train_fused.py fb15k-237 --llm vllm:microsoft/Phi-3-medium-4k-instruct
    --out s3://FILL-IN/model --workers 4
  backoffLimit: 2  # a new cluster resumes from the bucket
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image FILL-IN/kgc-ray
              envFrom: &secrets
                - secretRef: {name: kgc}
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
