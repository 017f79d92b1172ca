load("//bazel:part.bzl", "cc_part")

# nccl-tests' logs, nvidia-smi's topology, and tables of steps.
cc_part(
    name = "measurements",
    deps = [
        "//base",
        "//base/quantities",
        "//formats/import",
        "//formats/import/hub",
        "//formats/io",
        "//formats/proto",
        "//graph",
        "//protos:messages",
        "@conda//:boost",
    ],
)
