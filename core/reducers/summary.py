"""`summary`: mean, standard deviation and extremes of all values."""

from typing import Any

import numpy as np

from runfold.core.reducers.base import Columnar, Floats, Indexes, add_up, lengths


class Summary(Columnar):
    """Keeps moments about the mean, so that a large offset costs no precision."""

    name = "summary"
    columns = ("count", "mean", "squares", "min", "max")  # Squares are of distances to the mean.
    suffixes = (":std", ":min", ":max", ":count")

    def lift(self, values: Floats, weights: Floats | None) -> Floats:
        states = super().lift(values, weights)
        states[3:] = values
        return states

    def pool(self, states: Floats, starts: Indexes) -> Floats:
        """Chan's formula for any number of parts, with means taken relative to the first."""
        counts, means, squares, lows, highs = states
        sizes = lengths(starts, len(counts))
        count = add_up(counts, starts)
        offsets = means - means[starts].repeat(sizes)
        shift = add_up(counts * offsets, starts) / count
        spread = add_up(squares + counts * (offsets - shift.repeat(sizes)) ** 2, starts)
        low, high = np.minimum.reduceat(lows, starts), np.maximum.reduceat(highs, starts)
        return np.array([count, means[starts] + shift, spread, low, high])

    def fields(self, totals: Floats) -> dict[str, list[Any]]:
        count, mean, squares, low, high = totals
        return {
            "": mean.tolist(),
            ":std": np.sqrt(squares / count).tolist(),
            ":min": low.tolist(),
            ":max": high.tolist(),
            ":count": count.tolist(),
        }

    def possible(self, states: Floats) -> bool:
        _, _, squares, low, high = states
        in_order = np.isfinite(states[3:]).all() and (low <= high).all()
        return super().possible(states) and bool(in_order and not (squares < 0).any())
