"""How a fingerprint stores a table with one line for each tensor: its norm, then its projections."""

import base64

import numpy as np
from numpy.typing import NDArray

# A prime, so that the rows and columns of a weight are spread over all projections.
PROJECTIONS = 17

Table = NDArray[np.float64]


def encode(table: Table) -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode(table.astype("<f4").tobytes()).decode()


def decode(text: str) -> Table:
    return np.frombuffer(base64.b64decode(text), "<f4").astype(np.float64).reshape(-1, 1 + PROJECTIONS)


def distances(first: Table, second: Table) -> Table:
    """For each tensor, an estimate of the norm of the difference. Norms alone bound it from below."""
    with np.errstate(invalid="ignore"):
        gap = first - second
        return np.asarray(np.maximum(np.abs(gap[:, 0]), np.linalg.norm(gap[:, 1:], axis=1)))


def gradient_distances(first: Table, second: Table) -> Table:
    """As `distances`, for lines whose norm is that of what was projected. Only the turn is an estimate."""
    with np.errstate(invalid="ignore"):
        one, other = (line[:, 1:] / np.where(line[:, :1], line[:, :1], 1) for line in (first, second))
        turn = np.minimum(np.linalg.norm(one - other, axis=1), 2)  # between two unit vectors
        return np.asarray(np.hypot(first[:, 0] - second[:, 0], turn * np.sqrt(first[:, 0] * second[:, 0])))
