"""Counts the work that a check does, so that no program can make it run for long."""

from netdsl import limits


class Budget:
    def __init__(self, steps: int) -> None:
        self.steps_left = self._steps_given = steps
        self.layers = 0

    def charge(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise limits.LimitExceeded(
                f"the program takes too many steps to evaluate: the limit is {limits.STEPS:,}"
            )

    def count_layers(self, layers: int) -> None:
        self.layers += layers
        self.steps_left += limits.STEPS_PER_LAYER * layers
        if self.layers > limits.LAYERS:
            raise too_many_layers()

    @property
    def steps_spent(self) -> int:
        return self._steps_given + self.layers * limits.STEPS_PER_LAYER - self.steps_left


def too_many_layers() -> limits.LimitExceeded:
    return limits.LimitExceeded(f"the network has more than {limits.LAYERS:,} layers")
