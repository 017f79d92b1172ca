load("//bazel:part.bzl", "cc_part")

# The `batch` verb. It runs each job as a `plan` or an `evaluate` of this same program.
cc_part(
    name = "batch",
    deps = [
        "//base",
        "//formats/import",
        "//formats/import/hub",
        "//formats/import/trainers",
        "//formats/io",
        "//formats/text",
        "//protos:batch",
        "//protos:messages",
        "//service/client",
        "//service/flags",
    ],
)
