"""The direction of dependencies. A package may use only those that are listed before it."""

_LAYERS = [
    "base",
    "base/quantities",
    "graph",
    "ops_info",
    "passes",
    "costmodel/hardware",
    "costmodel/profiles",
    "costmodel/collectives",
    "costmodel/kernels",
    "costmodel/step",
    "strategy/solver",
    "strategy/space",
    "strategy/trainers",
    "strategy/baselines",
    "strategy/pipeline",
    "strategy/intra_op",
    "strategy/search",
    "strategy/bound",
    "strategy",
    "strategy/allocation",
    "strategy/trainer_search",
    "calibration",
    "formats/io",
    "formats/text",
    "formats/proto",
    "formats/import/builder",
    "formats/import/huggingface",
    "formats/import/onnx",
    "formats/import/paddle",
    "formats/import/mindspore",
    "formats/import/iopddl",
    "formats/import/hub",
    "formats/import",
    "formats/import/shell",
    "formats/import/trainers",
    "formats/import/measurements",
    "formats/export/iopddl",
    "formats/export",
    "formats/report",
    "formats/calibration",
    "service/api",
    "service/handlers",
    "service/flags",
    "service/client",
    "service/server/core",
    "service/server",
    "service/batch",
    "service/cli",
    "service",
]

def visible_above(package):
    """The visibility of a package's library.

    Args:
      package: Its path.

    Returns:
      The packages after it, and the tests and benchmarks.
    """
    if package not in _LAYERS:
        fail("give %s its place in bazel/layers.bzl" % package)
    later = ["//%s:__pkg__" % each for each in _LAYERS[_LAYERS.index(package) + 1:]]
    return later + ["//bench:__pkg__", "//tests:__subpackages__"]
