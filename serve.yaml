# For a running cluster: serve deploy serve.yaml. The args are the options of `kgc serve`; see docs/serving.md.
http_options:
  host: 127.0.0.1  # any other needs a secret in KGC_TOKEN, in the environment of `ray start` on the head
  port: 8000
applications:
  - name: kgc
    import_path: kgc_ray.serve.deployment:application
    route_prefix: /
    args:
      model: s3://FILL-IN/model
      workers: 1
      max_workers: 2
