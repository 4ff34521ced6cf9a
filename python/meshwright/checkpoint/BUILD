# Checkpoints that load on any layout, and single files for plain PyTorch.

py_library(
    name = "checkpoint",
    srcs = glob(["**/*.py"]),
    visibility = ["//python/meshwright:__subpackages__"],
    deps = ["//python/meshwright/sharding"],
)
