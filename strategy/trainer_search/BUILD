load("//bazel:part.bzl", "cc_part")

# The best layout that Megatron or torchtitan can run.
cc_part(
    name = "trainer_search",
    hot = True,
    deps = [
        "//base",
        "//costmodel/step",
        "//strategy",
        "//strategy/allocation",
        "//strategy/baselines",
        "//strategy/search",
        "//strategy/space",
        "//strategy/trainers",
    ],
)
