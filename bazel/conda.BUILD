load("@shardwright//bazel:precompiled.bzl", "precompiled_headers")
load("@shardwright//bazel:toolchain.bzl", "conda_toolchain")

package(default_visibility = ["//visibility:public"])

PREFIX = "%{prefix}"

exports_files([
    "bin/protoc",
    "bin/grpc_cpp_plugin",
])

filegroup(
    name = "well_known_protos",
    srcs = glob(["include/google/protobuf/*.proto"]),
)

precompiled_headers(
    name = "precompiled",
    prefix = PREFIX,
)

conda_toolchain(
    name = "toolchain",
    compiler = "gcc",
    # GCC mistakes every move of an absl::InlinedVector for one.
    flags = ["-Wno-maybe-uninitialized"],
    prefix = PREFIX,
)

cc_library(
    name = "absl",
    linkopts = "%{absl}".split(" "),
    deps = [":precompiled"],
)

# The libraries that need only their shared objects, if any.
[
    cc_library(
        name = name,
        linkopts = ["-l" + each for each in objects.split(" ") if each],
    )
    for name, objects in {
        "boost": "",
        "cli11": "",
        "curl": "curl",
        "eigen": "",
        "gtest_main": "gtest_main gmock gtest",
        "highway": "hwy",
        "openssl": "crypto",
        "prometheus": "prometheus-cpp-pull prometheus-cpp-core",
        "re2": "re2",
        "yaml": "yaml-cpp",
        "zlib": "z",
    }.items()
]

cc_library(
    name = "glog",
    defines = [
        "GLOG_USE_GFLAGS",
        "GLOG_USE_GLOG_EXPORT",
    ],
    linkopts = [
        "-lglog",
        "-lgflags",
    ],
)

cc_library(
    name = "grpc",
    linkopts = [
        "-lgrpc++",
        "-lgrpc",
        "-lgpr",
    ],
    deps = [":protobuf"],
)

cc_library(
    name = "highs",
    hdrs = glob(["include/highs/**"]),
    includes = ["include/highs"],
    linkopts = ["-lhighs"],
    visibility = [
        "@shardwright//bench:__pkg__",
        "@shardwright//tests:__subpackages__",
    ],
)

cc_library(
    name = "onnx",
    defines = [
        "ONNX_ML=1",
        "ONNX_NAMESPACE=onnx",
    ],
    linkopts = [
        "-lonnx",
        "-lonnx_proto",
    ],
    deps = [":protobuf"],
)

cc_library(
    name = "protobuf",
    linkopts = ["-lprotobuf"],
    deps = [":absl"],
)
