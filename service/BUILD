cc_binary(
    name = "shardwright",
    srcs = ["main.cc"],
    copts = ["-O1"],
    visibility = ["//:__subpackages__"],
    deps = [
        "//service/cli",
        "//service/flags",
        "//service/handlers",
        "//service/server/core",
    ],
)

# For programs of your own: ReadIopddl() and SolveInteger().
cc_library(
    name = "solver",
    visibility = ["//visibility:public"],
    deps = [
        "//formats/import/iopddl",
        "//strategy/solver",
    ],
)
