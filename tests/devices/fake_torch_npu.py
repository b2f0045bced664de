"""Takes torch-npu's place in tests. It has the names that we call, over the stand-in's back end."""

import os
import time
import types

import torch

from gradgauge.devices import standin_backend

__version__ = torch.__version__
MODE = os.environ["FAKE_NPU"]
if MODE == "no CANN":
    raise ImportError("libhccl.so: cannot open shared object file: No such file or directory")
if MODE == "crashes":
    os.abort()

standin_backend.install()
npu, announced = torch.npu, set()


def announce_once(*args, **kwargs):
    if not announced:
        announced.add("erfinv")
        message = (
            "[W] Warning: CAUTION: The operator 'aten::erfinv' is not currently supported on the "
            "NPU backend and will fall back to run on the CPU.\n"
        )
        os.write(2, message.encode())
    return standin_backend._run_on_host(torch.ops.aten.erfinv.default, *args, **kwargs)


library = torch.library.Library("aten", "IMPL")
library.impl("erfinv", announce_once, "PrivateUse1")
statistics = {"current": 1000, "peak": 1060}
# Tests read and set these. `waits` counts the calls of `synchronize`.
card = types.SimpleNamespace(index=0, poisoned=False, waits=0, generator=torch.Generator())


def synchronize(index=None):
    card.waits += 1
    if card.poisoned:
        raise RuntimeError("device-side assert triggered")


def device_count():
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else 1


class Event:
    """Its clock is a thousand times as fast as the host's, so that tests can tell them apart."""

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1e6 * (end.time - self.time)


vars(npu).update(
    card=card,
    Event=Event,
    synchronize=synchronize,
    device_count=device_count,
    set_device=lambda index: setattr(card, "index", index),
    get_rng_state=lambda device: card.generator.get_state(),
    set_rng_state=lambda state, device: card.generator.set_state(state),
    is_available=lambda: MODE != "no card",
    get_device_name=lambda index: "Fake910A",
    get_device_properties=lambda index: types.SimpleNamespace(L2_cache_size=1 << 20),
    is_bf16_supported=lambda: False,
    is_jit_compile_false=lambda: True,
    reset_peak_memory_stats=lambda index: None,
    memory_stats=lambda index: {
        f"{kind}_bytes.all.{moment}": size * factor
        for moment, size in statistics.items()
        for kind, factor in (("requested", 1), ("allocated", 512))
    },
    matmul=types.SimpleNamespace(allow_hf32=False),
    conv=types.SimpleNamespace(allow_hf32=True),
    utils=types.SimpleNamespace(get_cann_version=lambda: "9.0", is_support_inf_nan=lambda: False),
)
