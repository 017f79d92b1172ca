load("//bazel:part.bzl", "cc_part")

# The verbs of the command line.
cc_part(
    name = "cli",
    deps = [
        "//base",
        "//base/quantities",
        "//formats/import",
        "//formats/import/builder",
        "//formats/import/measurements",
        "//formats/import/trainers",
        "//formats/io",
        "//formats/proto",
        "//formats/report",
        "//formats/text",
        "//protos:messages",
        "//service/api",
        "//service/batch",
        "//service/client",
        "//service/flags",
        "//service/handlers",
        "//service/server",
    ],
)
