"""The plan: which weights are matrices, along which axes, and which are left to AdamW."""

from sgdx.rules.plan.matrix import Matrix, Treatment
from sgdx.rules.plan.table import Entry, Overrides, PlanTable, plan

__all__ = ["Entry", "Matrix", "Overrides", "PlanTable", "Treatment", "plan"]
