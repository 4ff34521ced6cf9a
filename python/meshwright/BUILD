# The package: its two extensions, its lowest layer, and the whole.

load("@meshwright_host//:constants.bzl", "HAS_GPU")
load("//tools/rules:cc.bzl", "python_extension")

package(default_visibility = [":__subpackages__"])

python_extension(
    name = "_cpu.so",
    deps = ["//cc/bindings"],
)

python_extension(
    name = "_cuda.so",
    visibility = ["//:__pkg__"],
    deps = ["//cuda/bindings"],
)

# A machine with no GPU fetches and runs nvcc only for the wheel, or when asked.
py_library(
    name = "extensions",
    data = ["_cpu.so"] + select({
        "//tools/rules:cuda": ["_cuda.so"],
        "//conditions:default": ["_cuda.so"] if HAS_GPU else [],
    }),
)

BASE = [
    "errors.py",
    "files.py",
    "processes.py",
    "strategy.py",
]

py_library(
    name = "base",
    srcs = BASE,
)

py_library(
    name = "meshwright",
    srcs = glob(
        ["**/*.py"],
        exclude = BASE,
    ),
    data = ["py.typed"],
    imports = [".."],
    visibility = ["//visibility:public"],
    deps = [
        "//python/meshwright/cli",
        "//python/meshwright/testing",
    ],
)
