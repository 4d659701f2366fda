from typing import final

@final
class Hedge:
    selects: bool
    horizon: int
    rounds: int
    lead: float
    rate: float
    gap: float
    weight: float
    share: float
    def __new__(
        cls, selects: bool, horizon: int, seed: int, rounds: int = 0, lead: float = 0, rate: float = 0, gap: float = 0
    ) -> Hedge: ...
    def update(self, old_loss: float, new_loss: float) -> None: ...
