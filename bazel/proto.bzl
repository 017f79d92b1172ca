"""C++ code generation with the conda environment's protoc."""

load(":part.bzl", "unity_sources")

def _generate(name, srcs, imports, suffix, flags, tools):
    stems = [src.removesuffix(".proto") + suffix for src in srcs]
    root = native.package_name()
    native.genrule(
        name = name + "_sources",
        srcs = srcs + imports + ["@conda//:well_known_protos"],
        outs = [stem + ending for stem in stems for ending in (".cc", ".h")],
        tools = ["@conda//:bin/protoc"] + tools,
        cmd = " ".join(
            ["$(location @conda//:bin/protoc) -I%s -Iexternal/conda/include" % root, flags] +
            ["$(location %s)" % src for src in srcs],
        ),
    )
    return {"srcs": [stem + ".cc" for stem in stems], "hdrs": [stem + ".h" for stem in stems], "includes": ["."], "copts": ["-O1"]}

def cc_messages(name, srcs, units = 1, **kwargs):
    """The message classes of `srcs`, whose import paths start at this package."""
    files = _generate(name, srcs, [], ".pb", "--cpp_out=$(RULEDIR)", [])
    files["srcs"] = unity_sources(name, files["srcs"], units)
    native.cc_library(name = name, deps = ["@conda//:protobuf"], **(files | kwargs))

def cc_service(name, src, imports, messages, **kwargs):
    """The gRPC stub and service classes of one proto file.

    Args:
      name: Of the library.
      src: The file that defines the service.
      imports: The files that it imports.
      messages: The library of their message classes.
      **kwargs: For cc_library.
    """
    plugin = "@conda//:bin/grpc_cpp_plugin"
    flags = "--grpc_out=$(RULEDIR) --plugin=protoc-gen-grpc=$(location %s)" % plugin
    files = _generate(name, [src], imports, ".grpc.pb", flags, [plugin])
    native.cc_library(name = name, deps = [messages, "@conda//:grpc"], **(files | kwargs))
