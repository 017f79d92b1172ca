package(default_visibility = ["//:service_and_below"])

# What needs no gRPC, and none of the planner.
CORE = [
    "call_key",
    "capacity",
    "dispatcher",
    "intake",
    "result_cache",
    "wire",
    "worker",
]

cc_library(
    name = "core",
    srcs = [name + ".cc" for name in CORE],
    hdrs = [name + ".h" for name in CORE] + ["bytes.h"],
    deps = [
        "//base",
        "//service:frame",
        "@conda//:openssl",
        "@conda//:protobuf",
    ],
)

cc_library(
    name = "server",
    srcs = [
        "exchange.cc",
        "exchange.h",
        "guard.cc",
        "guard.h",
        "information.cc",
        "information.h",
        "metrics.cc",
        "metrics.h",
        "raw_service.cc",
        "raw_service.h",
        "reflection.cc",
        "reflection.h",
        "server.cc",
        "worker_main.cc",
    ],
    hdrs = [
        "options.h",
        "server.h",
    ],
    deps = [
        ":core",
        "//protos:grpc",
        "//service:api",
        "//service:digest",
        "//service:memory_cap",
        "//service:protoset",
        "//service:secrets",
        "@conda//:grpc",
        "@conda//:prometheus",
    ],
)
