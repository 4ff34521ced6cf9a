# Starting ranks for tests, and comparing a layout with one plain process.

py_library(
    name = "testing",
    srcs = glob(["**/*.py"]),
    visibility = ["//python/meshwright:__subpackages__"],
    deps = [
        "//python/meshwright/engine",
        "//python/meshwright/hf",
        "//python/meshwright/mesh",
    ],
)
