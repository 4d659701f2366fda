"""How `fit` varies the optimiser's rates and L2. The model's own settings never change."""

from typing import NamedTuple

_PEAK_RATE = 1.45  # annealing takes out the noise of larger steps, and they make up for the rows that it slows
_MIN_RATE = 0.03
_TAIL = 0.3  # the share of an epoch over which the rates fall
_SLOWING_UNDER_L2 = 0.8  # larger steps learn repeated rows by heart sooner
_SLOWING_A_MISS = 0.5
_L2_STEP = 0.004  # over a row's tokens, as the pair terms are
_MIN_TRANSFER = 0.4  # of the training loss's relative fall, that the validation loss must share
_TRANSFER_A_STEP = 0.2
_MOST_STEPS_DOWN, _MOST_STEPS_UP = 1, 3


class Adjustment(NamedTuple):
    """What `Engine.learn_slice` changes in its copy of the optimiser's settings."""

    rate_scale: float
    min_factor_l2: float


class Schedule:
    """Anneals the rates in every epoch, and follows the validation loss from one epoch to the next."""

    def __init__(self, factor_l2: float) -> None:
        self._l2_step = _L2_STEP if factor_l2 > 0 else 0.0  # who turned L2 off wants none
        self._rate, self._l2_steps = 1.0, 0.0
        self._first: tuple[float, float] | None = None
        self._least = 0.0

    def at(self, share: float, tokens: float) -> Adjustment:
        """For rows of about `tokens` tokens, `share` of the way through an epoch."""
        annealed = max(_PEAK_RATE * min((1 - share) / _TAIL, 1), _MIN_RATE)
        rate = self._rate * (_SLOWING_UNDER_L2 if self._l2_steps else 1)
        return Adjustment(rate * annealed, self._l2_steps * self._l2_step / max(tokens, 2))

    def follow(self, train_loss: float | None, valid_loss: float | None) -> None:
        """Raises L2 while the model overfits, and lowers the rates if it then misses its best."""
        if not train_loss or not valid_loss:
            return
        if self._first is None:  # from now on rows repeat, and can be learned by heart
            self._first, self._least, self._l2_steps = (train_loss, valid_loss), valid_loss, 1
            return
        # Since the first epoch, as one epoch's change is mostly noise on a small validation set.
        learned, transferred = 1 - train_loss / self._first[0], 1 - valid_loss / self._first[1]
        if learned > 0:
            steps = (_MIN_TRANSFER - transferred / learned) / _TRANSFER_A_STEP
            self._l2_steps = max(self._l2_steps + max(-_MOST_STEPS_DOWN, min(steps, _MOST_STEPS_UP)), 0)
            if steps > 0 and valid_loss >= self._least:
                self._rate *= _SLOWING_A_MISS
        self._least = min(self._least, valid_loss)
