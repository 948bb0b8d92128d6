# The RayService with Ray's state in your Redis, so that workers keep serving while the head
# restarts. The password is the key redis_password of the secret beamsplit.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../rayservice
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef: {name: beamsplit, key: redis_password}
