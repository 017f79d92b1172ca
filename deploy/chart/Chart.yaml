apiVersion: v2
name: shardwright
description: A gRPC service that plans how to shard a model over a cluster, and its batch search
type: application
version: 0.2.0
appVersion: "0.2.0"
# The Job counts retries for each index.
kubeVersion: ">=1.29.0-0"
