cc_binary(
    name = "min_plus",
    srcs = ["min_plus.cc"],
    deps = ["//strategy/solver"],
)

cc_library(
    name = "integer_programme",
    srcs = ["integer_programme.cc"],
    hdrs = ["integer_programme.h"],
    deps = [
        "//strategy/solver",
        "@conda//:highs",
    ],
)

cc_binary(
    name = "solve_versus_highs",
    srcs = ["solve_versus_highs.cc"],
    deps = [
        ":integer_programme",
        "//formats/import/iopddl",
    ],
)
