# The lazy start: models whose parameters have no memory, and the sources of their values.

py_library(
    name = "loading",
    srcs = glob(["**/*.py"]),
    visibility = ["//python/meshwright:__subpackages__"],
    deps = [
        "//python/meshwright/hf",
        "//python/meshwright/mesh",
    ],
)
