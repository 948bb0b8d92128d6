# One download serves every pod. Name a storage class that many nodes can mount at once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: beamsplit-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
