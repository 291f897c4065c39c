apiVersion: v2
name: taod
description: A training job server that speaks NVIDIA's TAO Toolkit API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
