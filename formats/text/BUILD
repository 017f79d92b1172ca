load("//bazel:part.bzl", "cc_part")

# From results to text for people.
cc_part(
    name = "text",
    deps = [
        "//base",
        "//calibration",
        "//costmodel/profiles",
        "//protos:messages",
        "//strategy",
        "//strategy/space",
    ],
)
