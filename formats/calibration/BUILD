load("//bazel:part.bzl", "cc_part")

# From measurements and a cluster file to the calibrated cluster file.
cc_part(
    name = "calibration",
    deps = [
        "//base",
        "//calibration",
        "//costmodel/profiles",
        "//formats/proto",
        "//formats/text",
        "//protos:messages",
        "//strategy/space",
    ],
)
