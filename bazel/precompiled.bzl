"""GCC's precompiled form of common_headers.h, which nearly halves the time to compile."""

# GCC takes the one whose flags agree with the source file's, or else reads the headers.
_FLAGS = {"O1": "-O1", "O2": "-O2", "sanitized": "@$(location %s)"}

def precompiled_headers(name, prefix):
    """Declares the files that `-include NAME.h` reads.

    Args:
      name: Of their library.
      prefix: Of the build environment.
    """
    headers, sanitizers = Label(":common_headers.h"), Label(":parser_sanitizers.flags")
    compile = "{0}/bin/x86_64-conda-linux-gnu-g++ -isystem {0}/include".format(prefix)
    native.genrule(name = name + "_text", srcs = [headers], outs = [name + ".h"], cmd = "cp $< $@")
    for variant, flags in _FLAGS.items():
        native.genrule(
            name = name + "_" + variant,
            srcs = [headers, sanitizers],
            outs = [name + ".h.gch/" + variant],
            cmd = "%s -U_FORTIFY_SOURCE -DNDEBUG -std=c++20 -fPIC %s -x c++-header $(location %s) -o $@" %
                  (compile, flags.replace("%s", str(sanitizers)), headers),
        )
    files = [name + "_" + each for each in ["text"] + _FLAGS.keys()] + [sanitizers]
    native.cc_library(
        name = name,
        textual_hdrs = select({Label(":with_precompiled"): files, "//conditions:default": []}),
    )
