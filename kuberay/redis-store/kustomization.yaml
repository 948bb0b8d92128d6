# The RayService with stored responses in a Redis of its own, so that they outlive an upgrade or
# the head. The password is the key store_password of the secret beamsplit.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../rayservice
  - redis.yaml
patches:
  - target: {kind: RayService}
    path: serve-config.yaml
  # The ingress runs in the first worker group.
  - target: {kind: RayService}
    patch: |
      - {op: test, path: /spec/rayClusterConfig/workerGroupSpecs/0/groupName, value: cpu}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value:
          name: BEAMSPLIT_STORE_PASSWORD
          valueFrom:
            secretKeyRef: {name: beamsplit, key: store_password}
