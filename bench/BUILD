cc_binary(
    name = "min_plus",
    srcs = ["min_plus.cc"],
    deps = ["//strategy/solver"],
)

cc_binary(
    name = "versus_highs",
    srcs = [
        "integer_programme.cc",
        "integer_programme.h",
        "versus_highs.cc",
    ],
    deps = [
        "//formats:readers",
        "//service:api",
        "@conda//:highs",
    ],
)
