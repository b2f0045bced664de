"""The bundled suite: a declaration and an oracle for each family of routines."""

import gradgauge  # noqa: F401  Before torch, which a torch-npu without CANN would crash.
