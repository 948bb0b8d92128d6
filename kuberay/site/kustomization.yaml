# What differs from one site to the next. Both the RayService and the RayCluster use it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - model-cache.yaml
images:
  - name: beamsplit
    newName: beamsplit # the name that you pushed the image under
    newTag: latest # and its tag
