load("//bazel:part.bzl", "cc_part")

# What may be searched: meshes, pins and fixed choices.
cc_part(
    name = "space",
    hot = True,
    deps = [
        "//base",
        "//base/quantities",
        "//costmodel/collectives",
        "//costmodel/hardware",
        "//costmodel/profiles",
        "//costmodel/step",
        "//graph",
        "//passes",
    ],
)
