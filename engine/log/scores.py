"""An evaluation's values carry their direction, so that nothing has to guess it from a name."""


class HigherIsBetter(float):
    """A value such as an accuracy: `{"dev/accuracy": HigherIsBetter(0.9)}`."""


class LowerIsBetter(float):
    """A value such as a loss or an error rate."""
