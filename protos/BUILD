load("//bazel:proto.bzl", "cc_messages", "cc_service")

SERVICE = "shardwright/v1/planner_service.proto"

cc_messages(
    name = "messages",
    srcs = glob(["shardwright/v1/*.proto"]),
    copts = ["-O1"],  # Half the time to compile.
    visibility = ["//:formats_and_below"],
)

# What `batch --json` prints. No call carries it.
cc_messages(
    name = "batch",
    srcs = ["shardwright/batch/v1/summary.proto"],
    copts = ["-O1"],
    visibility = ["//:service_and_below"],
)

# Other projects' files.
cc_messages(
    name = "foreign",
    srcs = glob(["foreign/*.proto"]),
    copts = ["-O1"],
    visibility = ["//:formats_and_below"],
)

cc_messages(
    name = "grpc",
    srcs = glob(["foreign/grpc/*.proto"]),
    copts = ["-O1"],
    visibility = ["//:service_and_below"],
)

cc_service(
    name = "service",
    src = SERVICE,
    imports = glob(
        ["shardwright/v1/*.proto"],
        exclude = [SERVICE],
    ),
    messages = ":messages",
    visibility = ["//:service_and_below"],
)
