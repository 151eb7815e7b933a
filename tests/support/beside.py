"""What a framework's own logger has written, as {(step, key): value}, beside what runfold has."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from pytest import approx

from runfold.reader.fields import is_derived


def csv_points(path, step):
    """`step` is the name of the column that has it. Several rows for one step give their mean."""
    with Path(path).open() as file:
        rows = [{name: text for name, text in row.items() if text} for row in csv.DictReader(file)]
    values = defaultdict(list)
    for row in rows:
        for name, text in row.items():
            values[int(row[step]), name].append(float(text))
    return {at: fmean(each) for at, each in values.items()}


def tensorboard_points(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    tags = events.Tags()["scalars"]
    return {(event.step, tag): event.value for tag in tags for event in events.Scalars(tag)}


def assert_shows(reader, points, but_for=()):
    """runfold has these points and no others, but for keys of its own that start as given."""
    ours = {
        (result.iteration, name): value
        for result in reader.history()
        for name, value in result.items()
        if not (is_derived(name, result) or name.startswith(but_for))
    }
    assert len(points) > 5
    assert ours.keys() == points.keys(), sorted(ours.keys() ^ points.keys())
    differing = {at: (ours[at], v) for at, v in points.items() if ours[at] != approx(v, rel=1e-5)}
    assert not differing, differing
