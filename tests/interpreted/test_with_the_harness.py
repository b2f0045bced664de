"""The subject `triton` and a user's own kernel, from the command line."""

import torch

import gradgauge as library
from support import ROOT, randn, run_module

SOFTMAX = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, columns, BLOCK: tl.constexpr):
    places = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    row = tl.load(x + places{mask})
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + places, weights / tl.sum(weights, 0), inside)

def softmax(x):
    x, out = x.contiguous(), torch.empty(x.shape, dtype=x.dtype)
    columns = x.shape[-1]
    if x.numel():
        kernel[(x.numel() // columns,)](x, out, columns, triton.next_power_of_2(columns))
    return out

def trusted(x):
    return x.detach().softmax(-1)
"""


def test_a_missing_tail_mask_is_caught_from_an_example_that_has_no_tail(tmp_path):
    torch.save({"x": randn(4, 64)}, tmp_path / "example.pt")
    for name, mask, status in (("right", ", inside, -float('inf')", 0), ("wrong", "", 1)):
        (tmp_path / f"{name}.py").write_text(SOFTMAX.format(mask=mask))
        flags = f"--function={name}:softmax", f"--against={name}:trusted", "--inputs=example.pt"
        done = run_module("gradgauge", "verify", *flags, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
    assert "x_dim1_size63" in done.stdout
    assert (
        library.load(tmp_path / "reports/verify")
        .query("workload == 'captured'")
        .status.eq("ok")
        .all()
    )


def test_run_checks_the_subject_and_records_no_time(tmp_path):
    flags = "--quick", "--routine=entropy", "--workload=4096x18", "--variant=triton"
    done = run_module("gradgauge", "run", *flags, "--out", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "nothing is timed" in done.stdout
    table = library.load(tmp_path).set_index("metric")
    assert table.status["error"] == "ok"
    assert not table.unit.eq("s").any()
    assert "interpreter" in table.environment["error"]
    assert (
        table.value["peak_memory"] < 1.5 * 4096 * 18 * 4
    )  # The gradient, and a little for each row.
