"""Planning: what a model needs on hardware that is not here, learnt by compiling the real step for it."""

from jaxinfer.plan.planner import plan
from jaxinfer.plan.report import Plan

__all__ = ["Plan", "plan"]
