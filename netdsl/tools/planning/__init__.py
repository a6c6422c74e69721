"""Finds the layouts over many devices that fit their memory, without torch."""

from netdsl.analysis.layouts import Layout
from netdsl.tools.planning.report import Plan
from netdsl.tools.planning.searching import plan

__all__ = ["Layout", "Plan", "plan"]
