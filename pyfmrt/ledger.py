"""What a private model has spent of its budget. All of it follows from the settings, and none from the rows."""

from typing import Any, NamedTuple

from pyfmrt.errors import InputError, PrivacyBudgetError
from pyfmrt.optimizers import Private
from pyfmrt.util import checks


class Ledger(NamedTuple):
    """A share is of both epsilon and delta, and is 0 until it is charged. Noise is in units of the clipping norm."""

    fit_share: float = 0.0
    fit_noise: float = 0.0
    online_share: float = 0.0
    steps: int = 0

    def spent(self, budget: Private) -> tuple[float, float]:
        share = min(self.fit_share + self.online_share, 1.0)
        return share * budget.epsilon, share * budget.delta

    def share_for_fit(self, budget: Private) -> float:
        if self.fit_share or self.online_share:
            spender = "An earlier fit" if self.fit_share else "Online learning"
            raise PrivacyBudgetError(
                f"fit has no budget. {spender} has spent it: a private model is fitted once, first"
            )
        return 1 - budget.online_share

    def share_online(self, budget: Private) -> float:
        share = self.online_share or (budget.online_share if self.fit_share else 1.0)
        if share == 0:
            raise PrivacyBudgetError(
                f"fit has spent the whole budget, epsilon {budget.epsilon:g} and delta {budget.delta:g}. "
                "To learn online afterwards, set a share aside with the optimiser's online_share (--online-share)"
            )
        return share

    @classmethod
    def from_map(cls, stored: Any, budget: Private) -> "Ledger":
        ledger = cls(
            checks.number("fit_share", stored["fit_share"], 0, 1),
            checks.number("fit_noise", stored["fit_noise"], 0, 1e15),
            checks.number("online_share", stored["online_share"], 0, 1),
            checks.whole_number("steps", stored["steps"], 0, 2**62),
        )
        online = budget.online_share if ledger.fit_share else 1
        if ledger.fit_share not in (0, 1 - budget.online_share) or ledger.online_share not in (0, online):
            raise InputError("its privacy ledger does not fit its budget")
        if bool(ledger.fit_share) != bool(ledger.fit_noise):
            raise InputError("its privacy ledger has a fit without noise, or noise without a fit")
        if ledger.steps and not (ledger.fit_share or ledger.online_share):
            raise InputError("its privacy ledger has steps that were never charged")
        return ledger
