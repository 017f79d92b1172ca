"""A folder of C++ as one library."""

load(":layers.bzl", "visible_above")

# The constants that protoc gives the same name in every file.
_PER_FILE = ["schemas", "file_default_instances", "file_message_globals", "_static_init2_"]

def _join_impl(ctx):
    lines = []
    for index, src in enumerate(ctx.files.srcs):
        for name in _PER_FILE if src.basename.endswith(".pb.cc") else []:
            lines.append("echo '#undef {0}'; echo '#define {0} {0}_{1}'".format(name, index))
        lines.append("echo '#line 1 \"{0}\"'; cat {0}".format(src.path))
    ctx.actions.run_shell(
        inputs = ctx.files.srcs,
        outputs = [ctx.outputs.out],
        command = "(%s) >%s" % ("; ".join(lines), ctx.outputs.out.path),
        mnemonic = "Join",
    )

_join = rule(_join_impl, attrs = {"srcs": attr.label_list(allow_files = True), "out": attr.output()})

def unity_sources(name, srcs, units = 1):
    """Joins sources, so that the headers and templates that they share are compiled once.

    A name in an unnamed namespace must then differ from those in the library's other files.

    Args:
      name: Of the library.
      srcs: Its .cc files.
      units: How many files to make of them.

    Returns:
      Its `srcs`. Under --define=unity=off, they are left as they are.
    """
    joined = []
    for unit in range(min(units, len(srcs))):
        joined.append("%s.unity%d.cc" % (name, unit))
        own = srcs[unit * len(srcs) // units:(unit + 1) * len(srcs) // units]
        _join(name = "%s_unity%d" % (name, unit), srcs = own, out = joined[-1])
    return select({Label(":without_unity"): srcs, "//conditions:default": joined})

def cc_part(name, hot = False, units = 1, alone = [], files = "*", srcs = [], **kwargs):
    """The library of a package's .cc and .h files.

    Args:
      name: Of the library.
      hot: Planning spends its time here, so it gets -O2. The rest gets -O1, which compiles faster.
      units: How many translation units it is compiled as.
      alone: Sources that cannot share a unit, such as those that Highway includes again.
      files: The pattern of its files' paths, without their endings.
      srcs: Further sources.
      **kwargs: For cc_library.
    """
    native.cc_library(
        name = name,
        srcs = unity_sources(name, native.glob([files + ".cc"], exclude = alone), units) + alone + srcs,
        hdrs = native.glob([files + ".h"]),
        copts = [] if hot else ["-O1"],
        visibility = visible_above(native.package_name()),
        **kwargs
    )
