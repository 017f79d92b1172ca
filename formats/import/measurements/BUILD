load("//bazel:part.bzl", "cc_part")

# nccl-tests' logs, nvidia-smi's topology, tables of steps, and trainers' logs.
cc_part(
    name = "measurements",
    deps = [
        "//base",
        "//base/quantities",
        "//formats/import",
        "//formats/import/hub",
        "//formats/import/trainers",
        "//formats/io",
        "//formats/proto",
        "//graph",
        "//protos:messages",
        "@conda//:boost",
        "@conda//:re2",
    ],
)
