load("//bazel:part.bzl", "cc_part")

# Devices, links and clusters, and the constants of a runtime.
cc_part(
    name = "hardware",
    hot = True,
    deps = [
        "//base",
        "//graph",
    ],
)
