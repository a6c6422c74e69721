"""Sizes and compares networks from their declarations, without torch."""

from netdsl.sizing.comparing import Difference, diff
from netdsl.sizing.costs import Costs
from netdsl.sizing.fitting import Fit, fit
from netdsl.sizing.profiling import Profile, profile
from netdsl.sizing.sweeping import Sweep, sweep

__all__ = ["Costs", "Difference", "Fit", "Profile", "Sweep", "diff", "fit", "profile", "sweep"]
