package(default_visibility = ["//:service_and_below"])

# The `batch` verb. It runs each job as a `plan` of this same program.
cc_library(
    name = "batch",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["batch.h"],
    ),
    hdrs = ["batch.h"],
    implementation_deps = [
        "//formats:jobs",
        "//formats:readers",
        "//formats:temporary_file",
        "//formats:text",
        "//protos:batch",
        "//service:client",
        "//service:digest",
        "//service:flag_values",
        "//service:interrupt",
        "//service:memory_cap",
        "//strategy",
    ],
    deps = ["//service:arguments"],
)
