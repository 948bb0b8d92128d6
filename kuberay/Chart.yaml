apiVersion: v2
name: beamsplit
description: Text and vision models behind one OpenAI-compatible endpoint, on KubeRay
type: application
version: 0.1.0
appVersion: 0.1.0
annotations:
  beamsplit/ray-version: 2.61.0
