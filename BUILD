filegroup(
    name = "examples",
    srcs = glob(["examples/*.json"]),
    visibility = ["//tests:__subpackages__"],
)
