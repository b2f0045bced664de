"""What a check of an optimizer is given."""

from dataclasses import dataclass

from gradgauge.declarations.scenario import Scenario, Usage
from gradgauge.subjects.optimizer.reference import Reference
from gradgauge.subjects.optimizer.stepping import Setup, Stepper, step_count


@dataclass(frozen=True)
class Run:
    """An optimizer that has been driven through a workload.

    Args:
        stepper: Holds the optimizer, its weights and its gradients after the last step.
        reference: The oracle's path. Its `judge` holds any weights to that path.
        usage: How the optimizer must be driven. It is empty for a declared routine.
    """

    stepper: Stepper
    reference: Reference
    usage: Usage

    @property
    def scenario(self) -> Scenario:
        return self.stepper.scenario

    @property
    def oracle(self) -> Setup:
        return self.reference.standard.oracle

    @property
    def is_complete(self) -> bool:
        """Whether it took every step. A run ends early once its weights are not finite."""
        return self.stepper.taken == step_count(self.stepper.setup.call)

    @property
    def tests_its_own_formula(self) -> bool:
        """Whether there is no trusted optimizer, so that only invariants can show a wrong step."""
        return self.is_complete and self.reference.standard.routine.oracle_is_subject

    def studies(self, study: str) -> bool:
        """Tell whether the workload was made for this study, and has run to its end."""
        return self.is_complete and self.scenario.study == study
