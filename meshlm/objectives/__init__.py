"""What training minimizes."""

from meshlm.objectives.likelihood import Likelihood
from meshlm.objectives.objective import Mean, Objective, Outcome, Step

__all__ = ["Likelihood", "Mean", "Objective", "Outcome", "Step"]
