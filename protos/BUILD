load("//bazel:proto.bzl", "cc_messages", "cc_service")

package(default_visibility = [
    "//bench:__pkg__",
    "//formats:__subpackages__",
    "//service:__subpackages__",
    "//tests:__subpackages__",
])

SERVICE = "shardwright/v1/planner_service.proto"

cc_messages(
    name = "messages",
    srcs = glob(["shardwright/v1/*.proto"]),
    units = 2,
)

# What `batch --json` prints. No call carries it.
cc_messages(
    name = "batch",
    srcs = ["shardwright/batch/v1/summary.proto"],
)

# Other projects' files.
cc_messages(
    name = "foreign",
    srcs = glob(["foreign/*.proto"]),
)

cc_messages(
    name = "grpc",
    srcs = glob(["foreign/grpc/*.proto"]),
)

cc_service(
    name = "service",
    src = SERVICE,
    imports = glob(
        ["shardwright/v1/*.proto"],
        exclude = [SERVICE],
    ),
    messages = ":messages",
)
