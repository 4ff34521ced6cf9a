# The front door: initialize and the engine.

py_library(
    name = "engine",
    srcs = glob(["**/*.py"]),
    visibility = ["//python/meshwright:__subpackages__"],
    deps = [
        "//python/meshwright/checkpoint",
        "//python/meshwright/loading",
        "//python/meshwright/pipeline",
        "//python/meshwright/sharding",
        "//python/meshwright/tensor_parallel",
    ],
)
