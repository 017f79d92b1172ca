package(default_visibility = ["//:service_and_below"])

# The calls, and how they are answered in this process.
cc_library(
    name = "api",
    srcs = [
        "alternatives.cc",
        "calibrate.cc",
        "call_limits.cc",
        "calls.cc",
        "describe_operator.cc",
        "diff.cc",
        "evaluate.cc",
        "explain.cc",
        "export.cc",
        "inspect.cc",
        "local_api.cc",
        "prepared_job.cc",
        "report.cc",
        "saved_plan.cc",
        "search.cc",
        "search_thread.cc",
        "series.cc",
        "solve.cc",
        "starting_cluster.cc",
    ],
    hdrs = [
        "alternatives.h",
        "api.h",
        "calibrate.h",
        "call_limits.h",
        "calls.h",
        "describe_operator.h",
        "diff.h",
        "evaluate.h",
        "explain.h",
        "export.h",
        "inspect.h",
        "local_api.h",
        "prepared_job.h",
        "report.h",
        "saved_plan.h",
        "search.h",
        "search_thread.h",
        "series.h",
        "solve.h",
        "starting_cluster.h",
    ],
    deps = [
        ":frame",
        "//formats:convert",
        "//formats:export",
        "//formats:iopddl",
        "//formats:packed_graph",
        "//formats:text",
        "//formats/report",
        "//protos:messages",
        "//strategy",
    ],
)

cc_library(
    name = "client",
    srcs = [
        "connection.cc",
        "remote_api.cc",
    ],
    hdrs = [
        "connection.h",
        "remote_api.h",
    ],
    deps = [
        ":address",
        ":api",
        ":digest",
        ":flag_values",
        ":secrets",
        "//protos:service",
    ],
)

cc_library(
    name = "address",
    srcs = ["address.cc"],
    hdrs = ["address.h"],
    deps = ["//base"],
)

cc_library(
    name = "digest",
    srcs = ["digest.cc"],
    hdrs = ["digest.h"],
    deps = [
        "//formats:readers",
        "@conda//:openssl",
    ],
)

cc_library(
    name = "memory_cap",
    srcs = ["memory_cap.cc"],
    hdrs = ["memory_cap.h"],
    deps = ["//base"],
)

cc_library(
    name = "secrets",
    srcs = ["secrets.cc"],
    hdrs = ["secrets.h"],
    deps = [
        "//formats:readers",
        "@conda//:openssl",
    ],
)

# From a command line to a request.
cc_library(
    name = "requests",
    srcs = [
        "operator_request.cc",
        "requests.cc",
    ],
    hdrs = [
        "operator_request.h",
        "requests.h",
    ],
    deps = [
        ":flag_values",
        "//formats:readers",
    ],
)

cc_library(
    name = "flag_values",
    srcs = ["flag_values.cc"],
    hdrs = ["flag_values.h"],
    deps = [":arguments"],
)

# CLI11 is slow to compile, so this library alone includes it, and it includes no protos.
cc_library(
    name = "arguments",
    srcs = ["arguments.cc"],
    hdrs = ["arguments.h"],
    copts = ["-O1"],
    deps = [
        "//base",
        "@conda//:cli11",
    ],
)

cc_binary(
    name = "shardwright",
    srcs = [
        "main.cc",
        "serve.cc",
        "serve.h",
        "time_limit.cc",
        "time_limit.h",
        "verbs.cc",
        "verbs.h",
    ],
    deps = [
        ":address",
        ":arguments",
        ":client",
        ":interrupt",
        ":memory_cap",
        ":protoset",
        ":requests",
        "//formats:readers",
        "//formats:text",
        "//service/batch",
        "//service/server",
    ],
)

cc_library(
    name = "frame",
    hdrs = ["frame.h"],
)

cc_library(
    name = "interrupt",
    srcs = ["interrupt.cc"],
    hdrs = ["interrupt.h"],
    deps = ["@conda//:precompiled"],
)

cc_library(
    name = "protoset",
    srcs = ["protoset.cc"],
    hdrs = ["protoset.h"],
    deps = ["@conda//:protobuf"],
)

# For programs of your own: ReadIopddl() and SolveInteger().
cc_library(
    name = "solver",
    visibility = ["//visibility:public"],
    deps = [
        "//formats:iopddl",
        "//strategy/solver",
    ],
)
