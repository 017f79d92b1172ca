load("//bazel:part.bzl", "cc_part")

# One handler for each call.
cc_part(
    name = "handlers",
    deps = [
        "//base",
        "//costmodel/hardware",
        "//costmodel/kernels",
        "//costmodel/profiles",
        "//costmodel/step",
        "//formats/calibration",
        "//formats/export",
        "//formats/export/iopddl",
        "//formats/import/iopddl",
        "//formats/import/trainers",
        "//formats/io",
        "//formats/proto",
        "//formats/report",
        "//formats/text",
        "//graph",
        "//ops_info",
        "//passes",
        "//protos:messages",
        "//service/api",
        "//strategy",
        "//strategy/allocation",
        "//strategy/baselines",
        "//strategy/solver",
        "//strategy/space",
        "//strategy/trainer_search",
        "//strategy/trainers",
    ],
)
