# Serves a model at kgc-serve-svc:8000, inside the Kubernetes cluster. See docs/ray.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: kgc
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: kgc
        import_path: kgc_ray.serve.deployment:application
        route_prefix: /
        args: {model: "s3://FILL-IN/model", workers: 2, allowed_hosts: [kgc-serve-svc]}
  rayClusterConfig:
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
                limits: {cpu: "4", memory: 16Gi}  # capacity for the replicas, since the workers may join late
    workerGroupSpecs:
      - groupName: replicas
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: "4", memory: 16Gi}
