load("//bazel:part.bzl", "cc_part")

# The known devices and runtimes, with what was fitted to measurements.
cc_part(
    name = "profiles",
    srcs = glob(["*.inc"]),
    deps = [
        "//base",
        "//costmodel/hardware",
        "//ops_info",
        "//passes",
    ],
)
