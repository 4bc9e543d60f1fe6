apiVersion: v2
name: flint
description: PostgreSQL 18 with its storage in a separate service, made for read replicas
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
