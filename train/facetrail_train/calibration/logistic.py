"""Logistic regression, which converts a model's signals to probabilities."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


def fit_logistic(features: np.ndarray, targets: np.ndarray, penalty: float = 0.1) -> np.ndarray:
    """Return the weights [K] that predict `targets` [N], from 0 to 1, from `features` [N, K].

    The L2 `penalty` keeps the weights finite if the classes are separable.
    """
    features = features.astype(float)
    targets = targets.astype(float)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the L2-regularized cross-entropy at `weights` [K], and its gradient [K]."""
        logits = features @ weights
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + penalty * weights @ weights / 2
        return loss, features.T @ (expit(logits) - targets) + penalty * weights

    return minimize(compute_loss_and_gradient, np.zeros(features.shape[1]), jac=True).x
