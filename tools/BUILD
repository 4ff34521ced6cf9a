# The sweep that writes the table of supported models.

load("//tools/rules:python.bzl", "python_program")

py_library(
    name = "tools",
    srcs = ["support_table.py"],
    visibility = ["//tests:__pkg__"],
    deps = ["//python/meshwright"],
)

python_program(
    name = "support_table",
    module = "tools.support_table",
    tags = ["manual"],
    deps = [":tools"],
)
