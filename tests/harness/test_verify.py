"""`gradgauge verify`, on the bundled suite and on a user's."""

import fnmatch
import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
from benchmarks.categorical import entropy
from benchmarks.rmsprop import rmsprop
from studies.faults import FAULTS, IMPL
from studies.planted_faults import catch

from gradgauge import Variant, regimes
from gradgauge.cases import Filters, select
from gradgauge.declarations.suite import load_suite
from gradgauge.engine import evaluate
from gradgauge.metrics.definitions import ACCURACY
from gradgauge.results.store import read_run
from support import FIXTURES, ROOT, UNCHECKED_IN_FLOAT32, make_project, randn, seeded, verified

SUITE = load_suite(ROOT / "benchmarks")
NAIVE_SOFTPLUS = """
import torch
from gradgauge import *

def sized(rows, columns):
    return lambda generator: {"x": torch.randn(rows, columns, generator=generator)}

softplus = FunctionRoutine(
    name="softplus",
    oracle=lambda x: -torch.nn.functional.logsigmoid(-x),
    bound=Bound(absolute=1e-5, relative=1e-5),
    gradients=("x",),
    variants=[Variant("naive", lambda x: x.exp().log1p(), role="subject")],
    workloads=[Workload("plain", sized(8, 8))],
    hard=[HardInputs(sized, (8, 8), ("x",), ["ordinary", "large"], dtypes=("float32",))],
)
"""


@pytest.mark.parametrize("routine", SUITE.routines)
def test_our_subjects_pass_every_regime_in_float32(routine):
    here = (v for v in SUITE.routines[routine].variants if not v.why_not_on("cpu"))
    subjects = [v.name for v in here if v.role == "subject"]
    for group in select(
        SUITE.routines, Filters([routine], subjects, dtypes=["float32"], hard=True)
    ):
        for result in evaluate(SUITE.routines[routine], group, ACCURACY, thorough=True):
            unchecked = group.setting.workload in UNCHECKED_IN_FLOAT32[routine]
            assert result.status == ("unchecked" if unchecked else "ok"), (group, result.reason)


@pytest.mark.parametrize(
    ("routine", "workload", "variant", "dtype", "reason"),
    [
        (
            "log_esp",
            "log_probabilities",
            "published",
            "float32",
            r"gradient of x: .*e\+\d\d, should",
        ),
        ("rmsprop", "steady_long_full", "torch", "float32", r"not finite from step 1\d\d\d"),
        ("rmsprop", "zeros", "torch", "float16", r"not finite from step 1: .* is nan"),
        ("entropy", "masked_inf", "published", "float32", r"value: .* is nan"),
        ("noise_mode", "one_unmasked", "published", "bfloat16", "draws are impossible"),
        ("sample", "one_unmasked_rare", "published", "float16", "draws are impossible"),
    ],
)
def test_the_known_faults_are_found(routine, workload, variant, dtype, reason):
    result = verified(SUITE.routines[routine], workload, variant, dtype)
    assert result.status == "failed"
    assert re.search(reason, result.reason)


def test_drift_is_a_curve_and_a_bad_baseline_excuses_nothing():
    class Restless(torch.optim.RMSprop):
        """Right at every step that is checked on its own."""

        def step(self):
            super().step()
            for param, state in self.state.items():
                if state["step"] == 1234:
                    param.data += 20

    variants = [Variant("restless", Restless), *rmsprop.variants]
    routine = replace(rmsprop, variants=variants, drift_baseline="restless")
    checks = {
        check.quantity: check for check in verified(routine, "ordinary_long", "restless").checks
    }
    assert [name for name, check in checks.items() if not check.passed] == ["drift"]
    curve = dict(checks["drift"].curve)
    assert curve[1000] < 1e-6 < 0.01 < curve[2000]


@pytest.mark.parametrize(("dtype", "seed"), [("bfloat16", 10), ("float16", 19), ("float16", 1)])
def test_decay_that_cancels_a_gradient_is_no_alarm_but_wrong_decay_is(dtype, seed):
    right = rmsprop.variant("portable")

    def wrong(params, weight_decay):
        return right.load()(params, weight_decay=1.01 * weight_decay)

    routine = replace(rmsprop, variants=[Variant("wrong", wrong), *rmsprop.variants])
    assert verified(routine, "ordinary_decay", "portable", dtype, seed).status == "ok"
    checks = verified(routine, "ordinary_decay", "wrong", dtype, seed).checks
    assert "drift" in [check.quantity for check in checks if not check.passed]


def overwrites(logits):
    value = entropy.oracle(logits.clone())
    logits.data += 1
    return value


def consumes_randomness(logits):
    return entropy.oracle(logits) + 0 * torch.rand(())


def detaches_once(logits):
    weights = logits.softmax(-1)
    gradient = torch.func.grad(lambda x: entropy.oracle(x).sum())(logits.detach())
    linear = ((logits - logits.detach()) * gradient).sum(-1) + 0 * weights.square().sum(-1)
    return entropy.oracle(logits.detach()) + linear


@pytest.mark.parametrize(
    ("function", "quantity"),
    [
        (overwrites, "inputs"),
        (consumes_randomness, "global random state"),
        (detaches_once, "second derivative by logits"),
    ],
)
def test_faults_that_leave_value_and_gradient_right(function, quantity):
    result = verified(
        replace(entropy, variants=[Variant("faulty", function)]), "ordinary", "faulty"
    )
    assert result.reason.startswith(f"{quantity}:")


@pytest.mark.parametrize("name", regimes.STOCK)
def test_every_regime_changes_something_and_spares_its_input(name):
    regime, x = regimes.STOCK[name], randn(12, 9)
    changed = regime.change(x, seeded())
    unchanged = torch.equal(changed, x) and changed.stride() == x.stride()
    assert (unchanged and regime.resize((12, 9), 1) == (12, 9)) == (name == "ordinary")
    assert torch.equal(x, randn(12, 9))


def replay_in(output):
    return shlex.split(re.search("replay: gradgauge (.*)", output)[1])


def test_a_failure_names_its_regime_and_element_and_replays(gradgauge, tmp_path):
    project = make_project(tmp_path, NAIVE_SOFTPLUS)
    found = gradgauge("verify", "--seed", 3, cwd=project)
    assert found.status == 1
    assert "softplus, naive, float32, large" in found.out
    reason = re.search(r"value: \[\d, \d\] is inf, should be \d+\.\d+", found.out)[0]
    page = (project / "reports/verify/index.html").read_text()
    assert re.search(r'<td [^>]*class="failed".*✖ ∞', page)

    again = gradgauge(*replay_in(found.out), cwd=project)
    assert again.status == 1
    assert reason in again.out
    assert (project / "reports/verify/index.html").read_text() == page
    assert gradgauge("verify", "--workload", "ordinary", cwd=project).status == 0


def test_a_search_shrinks_the_fault_to_one_number_that_replays(gradgauge, tmp_path):
    project = make_project(tmp_path, NAIVE_SOFTPLUS)
    found = gradgauge("verify", "--search", 60, cwd=project)
    assert found.status == 1
    (file,) = project.glob("reports/verify/cases/*.json")
    (value,) = json.loads(file.read_text())["inputs"]["x"]["values"]
    assert value > 88  # Where exp overflows in float32.
    assert gradgauge(*replay_in(found.out), cwd=project).status == 1


def test_a_search_applies_the_limit_that_its_replay_does(gradgauge, tmp_path):
    declarations = NAIVE_SOFTPLUS.replace(
        'Variant("naive", lambda x: x.exp().log1p(), role="subject")],',
        'Variant("near", lambda x: 1.002 * exact(x), role="subject"),'
        'Variant("far", lambda x: 1.01 * exact(x), role="subject"),'
        'Variant("peer", lambda x: 1.001 * exact(x))], bound_from="peer",',
    )
    project = make_project(tmp_path, f"{declarations}exact = softplus.oracle")
    gradgauge("verify", "--search", 4, cwd=project)
    results = read_run(project / "reports/verify/results.json").results
    assert {result.variant: result.status for result in results} == {"near": "ok", "far": "failed"}
    for result in results:
        replayed = gradgauge("verify", "--case", result.saved_case, cwd=project)
        assert replayed.status == (result.status == "failed")
    assert read_run(project / "reports/verify/results.json").results == results


def test_a_case_of_format_version_1_replays_on_any_variant(gradgauge, tmp_path):
    case = ["verify", "--case", FIXTURES / "case-v1.json"]
    assert gradgauge(*case, "--variant=portable", "--variant=published", cwd=tmp_path).status == 0
    results = read_run(tmp_path / "reports/verify/results.json").results
    assert {r.variant: r.status for r in results} == {"portable": "ok", "published": "failed"}
    assert (
        "is not a gradgauge case file"
        in gradgauge("verify", "--case", FIXTURES / "results-v1.json", cwd=tmp_path).err
    )


def test_every_planted_fault_still_fits_the_source(tmp_path):
    package = shutil.copytree(IMPL, tmp_path / "impl", ignore=shutil.ignore_patterns("__pycache__"))
    assert len(FAULTS) >= 30
    assert {fault.routine for fault in FAULTS} == set(SUITE.routines)
    for fault in FAULTS:
        fault.plant(package)
        compile((package / fault.file).read_text(), fault.file, "exec")
        shutil.copy(IMPL / fault.file, package / fault.file)


@pytest.mark.parametrize("routine", SUITE.routines)
def test_a_planted_fault_of_each_routine_is_caught(routine):
    """`nox -s faults` takes them all."""
    assert catch(next(f for f in FAULTS if (f.routine, f.variant) == (routine, "portable")))


FINDINGS = re.findall(
    r"`([^`]+)` \| `--routine (\w+) --variant (\w+) --workload (\w+) --dtype (\w+)`",
    FINDINGS_PAGE := (ROOT / "docs/findings.md").read_text(),
)


def test_every_finding_in_the_docs_says_what_its_replay_prints():
    assert len(FINDINGS) == FINDINGS_PAGE.count("`--routine") > 0


@pytest.mark.parametrize("finding", FINDINGS, ids=lambda finding: "-".join(finding[1:]))
def test_every_finding_in_the_docs_replays_with_its_own_symptom(finding):
    symptom, routine, variant, workload, dtype = finding
    result = verified(SUITE.routines[routine], workload, variant, dtype)
    shown = [str(check) for check in result.checks if not check.passed] or [result.reason]
    assert (result.status in ("failed", "error"), result.stage) == (True, None)
    assert fnmatch.filter(shown, symptom.replace("...", "*") + "*"), shown
