"""`regression`: errors, R² and Pearson's r, from moments that merge by Chan's formula."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from runfold.core.limits import MAX_ARRAY_ELEMENTS
from runfold.core.reducers.base import Fields, Floats, Spec, require
from runfold.core.reducers.columns import Columns, Layout
from runfold.core.reducers.evaluation.report import NO_SAMPLES, Evaluation, Report, heading
from runfold.core.reducers.samples import FINE, Samples, flaws_in, id_column, is_within

_METRICS = ("mse", "rmse", "mae", "r2", "pearson")

# The rows of the totals, which have a column for each output. Each pair is of targets, then of
# predictions. Means are measured from an origin among the values, so 1e9 + 0.1 loses no digits.
_COUNT, _CROSS, _SQUARED, _ABSOLUTE = range(4)
_ORIGINS, _MEANS, _SPREADS = slice(4, 6), slice(6, 8), slice(8, 10)
_ROWS = 10


class RegressionForm(NamedTuple):
    """What a key's first call fixes."""

    outputs: int
    has_ids: bool

    def checked(self) -> "RegressionForm":
        fits = is_within(self.outputs, 1, MAX_ARRAY_ELEMENTS)
        require(fits, f"a sample may have 1 to {MAX_ARRAY_ELEMENTS} outputs")
        return self


class Regression(Evaluation[RegressionForm]):
    """Of several outputs, each metric is the mean of theirs."""

    name = "regression"
    logged_by = "log_regression"
    subkeys = ("count", *_METRICS)

    def form_of(self, spec: Spec) -> RegressionForm:
        return RegressionForm(*spec.form)

    def load_form(self, data: list[Any]) -> RegressionForm:
        return RegressionForm(*data).checked()

    def heading(self, form: RegressionForm) -> Fields:
        return heading(self.name)

    def row_width(self, form: RegressionForm) -> int:
        return form.outputs

    def layouts(self, form: RegressionForm, logged: int) -> dict[str, Layout]:
        names = ("target", "predicted") if form.has_ids else ()
        return dict.fromkeys(names, Layout((form.outputs,), is_float=True))

    def digest(self, form: RegressionForm, samples: Samples) -> Columns:
        pair = [np.asarray(each, float) for each in (samples.targets, samples.values)]
        flaws = flaws_in(*pair)
        target, predicted = (np.where(flaws[:, None] == FINE, each, 0.0) for each in pair)
        return {"target": target, "predicted": predicted, "flaw": flaws, **id_column(samples)}

    def summarize(self, form: RegressionForm, rows: Columns) -> Floats:
        # Samples lie along the last axis, the only one over which NumPy sums pairwise.
        pair = np.array([rows["target"].T, rows["predicted"].T], float, order="C")
        totals, errors = np.empty((_ROWS, form.outputs)), pair[0] - pair[1]
        totals[_COUNT] = pair.shape[-1]
        totals[_SQUARED], totals[_ABSOLUTE] = (errors**2).sum(-1), np.abs(errors).sum(-1)
        totals[_ORIGINS] = pair[..., 0]
        pair -= totals[_ORIGINS, :, None]
        totals[_MEANS] = pair.mean(-1)
        pair -= totals[_MEANS, :, None]
        totals[_SPREADS], totals[_CROSS] = (pair**2).sum(-1), (pair[0] * pair[1]).sum(-1)
        return totals.ravel()

    def add(self, form: RegressionForm, totals: Sequence[Floats]) -> Floats:
        parts = np.array(totals).reshape(len(totals), _ROWS, form.outputs)
        added, counts = parts.sum(0), parts[:, _COUNT, None]
        added[_ORIGINS] = parts[0, _ORIGINS]
        means = (parts[:, _ORIGINS] - added[_ORIGINS]) + parts[:, _MEANS]
        added[_MEANS] = (counts * means).sum(0) / added[_COUNT]
        apart = means - added[_MEANS]
        added[_SPREADS] += (counts * apart**2).sum(0)
        added[_CROSS] += (counts[:, 0] * apart[:, 0] * apart[:, 1]).sum(0)
        return np.asarray(added).ravel()

    def possible(self, form: RegressionForm, totals: Floats, samples: int) -> bool:
        if len(totals) != _ROWS * form.outputs:
            return False
        rows = totals.reshape(_ROWS, -1)
        is_negative = (rows[[_SQUARED, _ABSOLUTE]] < 0).any() or (rows[_SPREADS] < 0).any()
        return bool((rows[_COUNT] == samples).all() and not is_negative)

    def report(
        self,
        form: RegressionForm,
        logged: int,
        totals: Floats | None,
        rows: Sequence[Columns],
        spec: Spec,
    ) -> Fields:
        report = Report(self.name, 0 if totals is None else int(totals[0]))
        if totals is None:
            report.leave_out(_METRICS, NO_SAMPLES)
            return report.fields
        sums = totals.reshape(_ROWS, -1)
        of_targets, of_predictions = sums[_SPREADS]
        mse = sums[_SQUARED] / sums[_COUNT]
        by_output = {"mse": mse, "rmse": np.sqrt(mse), "mae": sums[_ABSOLUTE] / sums[_COUNT]}
        if not of_targets.all():
            report.leave_out(["r2", "pearson"], "the targets are all equal")
        else:
            by_output["r2"] = 1 - sums[_SQUARED] / of_targets
            if of_predictions.all():
                pearson = sums[_CROSS] / np.sqrt(of_targets) / np.sqrt(of_predictions)
                by_output["pearson"] = pearson.clip(-1, 1)
            else:
                report.leave_out(["pearson"], "the predictions are all equal")
        for name, values in by_output.items():
            report.add(name, float(values.mean()))
        return report.fields
