workspace(name = "shardwright")

load("//bazel:conda.bzl", "conda_repository")
load("//bazel:offline.bzl", "offline_repositories")

offline_repositories()

conda_repository(name = "conda")

register_toolchains("@conda//:toolchain")
