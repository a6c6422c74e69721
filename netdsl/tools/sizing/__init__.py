"""Sizes and compares networks from their declarations, without torch."""

from netdsl.analysis.costs import Costs
from netdsl.tools.sizing.comparing import Difference, diff
from netdsl.tools.sizing.fitting import Fit, fit
from netdsl.tools.sizing.profiling import Profile, profile
from netdsl.tools.sizing.sweeping import Sweep, sweep

__all__ = ["Costs", "Difference", "Fit", "Profile", "Sweep", "diff", "fit", "profile", "sweep"]
