"""The calls that log samples: their shapes and options are checked, and their arrays queued."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeVar, cast

from runfold.core.names import Key, metric_key
from runfold.core.numbers import as_int_if_whole, refuse_negative
from runfold.core.reducers import REDUCERS
from runfold.core.reducers.arrays import ArrayForm, Elementwise
from runfold.core.reducers.base import Spec, require
from runfold.core.reducers.evaluation.classes import (
    LABELS,
    LOGITS,
    PROBABILITIES,
    ClassForm,
    OfClasses,
)
from runfold.core.reducers.evaluation.classification import Classification
from runfold.core.reducers.evaluation.multilabel import Multilabel
from runfold.core.reducers.evaluation.regression import Regression, RegressionForm
from runfold.core.reducers.samples import form_difference
from runfold.producer.recording.arrays import Given, as_given, as_ids, is_whole, on_host, pieces
from runfold.producer.recording.calls import MISUSE, naming, track_for
from runfold.producer.recording.recorder import Recorder
from runfold.producer.recording.tracks import Track

_DEFAULT_TOP_K = 5
_FEWEST_ONE_HOT = 8  # Rows. Fewer may have one label each by chance.
_ONE_HOT = (
    "key {!r}: N × C targets mean multi-label, where each class is judged alone, but these look "
    "one-hot. If each sample has one class, pass targets.argmax(-1)"
)

_Form = TypeVar("_Form", ArrayForm, ClassForm, RegressionForm)
_Option = TypeVar("_Option")


def log_classification(
    recorder: Recorder,
    key: Key,
    scores: Any,
    targets: Any,
    ids: Any,
    logits: bool,
    options: tuple[Any, Any, Any, Any],
) -> None:
    """`options` are `num_classes`, `class_names`, `top_k` and `ignore_index`."""
    with _naming(key) as name:
        scores, targets = _pair(scores, targets, "scores")
        if ids is not None:
            ids = as_ids(ids, targets.shape[0])
        if not targets.shape[0]:  # An empty list says nothing of the form.
            return
        is_multilabel = targets.ndim == 2
        if is_multilabel:
            _require_alike(scores, targets, "scores")
        reduce = Multilabel.name if is_multilabel else Classification.name
        first = _first_form(recorder, name, reduce, ClassForm)
        kind = _kind_of(scores, is_multilabel, logits)
        form = _class_form(kind, scores, ids is not None, is_multilabel, options, first)
        _check_form(form, first)
        cast(OfClasses, REDUCERS[reduce]).check(form, on_host(scores), on_host(targets))
        track = _declare(recorder, name, reduce, form)
    if is_multilabel and first is None and _seem_one_hot(targets):
        recorder.warn(f"one-hot {name}", _ONE_HOT.format(name))
    for piece in pieces(scores, targets=targets, ids=ids):
        recorder.add(track, piece)


def log_regression(recorder: Recorder, key: Key, predictions: Any, targets: Any, ids: Any) -> None:
    with _naming(key) as name:
        predictions, targets = _pair(predictions, targets, "predictions")
        count = targets.shape[0]
        ids = None if ids is None else as_ids(ids, count)
        if not count:
            return
        _require_alike(predictions, targets, "predictions")
        form = RegressionForm(targets.shape[1] if targets.ndim == 2 else 1, ids is not None)
        _check_form(form, _first_form(recorder, name, Regression.name, RegressionForm))
        track = _declare(recorder, name, Regression.name, form)
    for piece in pieces(predictions.reshape(count, -1), None, targets.reshape(count, -1), ids):
        recorder.add(track, piece)


def log_array(recorder: Recorder, key: Key, array: Any, reduce: str | None) -> None:
    with _naming(key) as name:
        array = as_given(array, "elements")
        first = _first_form(recorder, name, Elementwise.name, ArrayForm)
        if reduce is None:
            reduce = first.reduce if first else "sum"
        form = ArrayForm(reduce, tuple(array.shape))
        _check_form(form, first)
        track = _declare(recorder, name, Elementwise.name, form)
    recorder.add(track, next(pieces(array.reshape(1, -1))))


def log_by_id(
    recorder: Recorder, key: Key, values: Any, weight: Any, ids: Any, options: tuple[Any, ...]
) -> None:
    with _naming(key):
        values = as_given(list(values) if isinstance(values, Iterator) else values, "values")
        require(values.ndim == 1, f"expected 1 dimension, got {tuple(values.shape)}")
        count = values.shape[0]
        ids = as_ids(ids, count)
        if weight is not None:
            weight = as_given(weight, "weights")
            fits = tuple(weight.shape) in ((), (1,), (count,))
            require(fits, f"got weights of shape {tuple(weight.shape)} for {count} values")
            weight = weight.reshape(-1)
            if on_host(weight) is not None:
                refuse_negative(weight)
    track = track_for(recorder, key, options)
    for piece in pieces(values, weight, ids=ids):
        recorder.add(track, piece)


@contextmanager
def _naming(key: Key) -> Iterator[str]:
    name = metric_key(key)
    try:
        yield name
    except MISUSE as error:
        raise naming(name, error) from None


def _pair(outputs: Any, targets: Any, what: str) -> tuple[Given, Given]:
    """Both with a row for each sample. A single column counts as one dimension."""
    given = as_given(outputs, what), as_given(targets, "targets")
    # No dimension is what `squeeze()` leaves of a last batch of one.
    pair = [each if each.ndim else each.reshape(1) for each in given]
    shapes = [tuple(each.shape) for each in pair]
    if not all(len(shape) in (1, 2) and 0 not in shape[1:] for shape in shapes):
        advice = "reshape them to a row for each sample"
        if len(shapes[0]) == len(shapes[1]) + 1 > 2 and shapes[0][2:] == shapes[1][1:]:
            advice += ", with the classes last: scores.movedim(1, -1).flatten(0, -2)"
        raise ValueError(f"got {what} of shape {shapes[0]} and targets of {shapes[1]}; {advice}")
    if shapes[0][0] != shapes[1][0]:
        raise ValueError(f"{what} of shape {shapes[0]} don't match targets of shape {shapes[1]}")
    outputs, targets = (each.reshape(-1) if each.shape[1:] == (1,) else each for each in pair)
    return outputs, targets


def _seem_one_hot(targets: Given) -> bool:
    if on_host(targets) is None or len(targets) < _FEWEST_ONE_HOT:
        return False
    return bool(((targets == 1).sum(axis=1) == 1).all())


def _require_alike(outputs: Given, targets: Given, what: str) -> None:
    if (own := tuple(outputs.shape)) != (wanted := tuple(targets.shape)):
        raise ValueError(f"{what} of shape {own} don't match targets of shape {wanted}")


def _first_form(recorder: Recorder, name: str, reduce: str, kind: type[_Form]) -> _Form | None:
    if (track := recorder.by_spelling.get(name)) is None:
        return None
    _require_reducer(track, reduce)
    return kind(*track.spec.form)


def _require_reducer(track: Track, reduce: str) -> None:
    if track.reduce != reduce:
        raise ValueError(f"it was first logged as {track.reduce!r}, not as {reduce!r}")


def _check_form(form: _Form, first: _Form | None) -> None:
    if first is None:
        form.checked()
    elif form != first:
        raise ValueError(f"unlike its first call, this one has {form_difference(first, form)}")


def _declare(recorder: Recorder, name: str, reduce: str, form: _Form) -> Track:
    # A plain tuple, so that a pickled Producer names no class of these.
    track = recorder.declare(name, Spec(reduce, form=tuple(form)))
    _require_reducer(track, reduce)  # Again, since another thread may have got there first.
    _check_form(form, type(form)(*track.spec.form))
    return track


def _kind_of(scores: Given, is_multilabel: bool, logits: bool) -> str:
    if is_whole(scores) and (is_multilabel or scores.ndim == 1):
        require(not logits, "integers are predicted labels, so they can't be logits")
        return LABELS
    return LOGITS if logits else PROBABILITIES


def _class_form(
    kind: str,
    scores: Given,
    has_ids: bool,
    is_multilabel: bool,
    options: tuple[Any, Any, Any, Any],
    first: ClassForm | None,
) -> ClassForm:
    """An option that the call leaves out is the first call's."""
    num_classes, class_names, top_k, ignore_index = options
    columns = scores.shape[1] if scores.ndim == 2 else 0
    names = _or_else(class_names, _names, first.class_names if first else ())
    implied = columns or (
        2 if kind != LABELS else first.num_classes if first else len(names) or None
    )
    classes = _or_else(num_classes, lambda n: _whole(n, "num_classes"), implied)
    usual = (_DEFAULT_TOP_K,) if columns > _DEFAULT_TOP_K and not is_multilabel else ()
    top_k = _or_else(top_k, _top_k, first.top_k if first else usual)
    require(not (top_k and is_multilabel), "top_k needs one target class for each sample")
    earlier = first.ignore_index if first else None
    ignored = _or_else(ignore_index, lambda n: _whole(n, "ignore_index"), earlier)
    return ClassForm(classes, kind, columns, has_ids, top_k, names, ignored)


def _or_else(given: Any, read: Callable[[Any], _Option], default: _Option) -> _Option:
    return default if given is None else read(given)


def _whole(number: Any, what: str) -> int:
    whole = as_int_if_whole(number.item() if getattr(number, "shape", None) == () else number)
    if not isinstance(whole, Integral) or isinstance(whole, bool):
        raise TypeError(f"{what} must be an int, not {number!r:.40}")
    return int(whole)


def _top_k(given: Any) -> tuple[int, ...]:
    is_several = hasattr(given, "__len__") and getattr(given, "shape", None) != ()
    return tuple(sorted({_whole(k, "top_k") for k in (given if is_several else [given])}))


def _names(given: Any) -> tuple[str, ...]:
    """From a list, or from a mapping such as transformers' `id2label`."""
    if isinstance(given, Mapping):
        by_label = {str(label): name for label, name in given.items()}
        labels = [*map(str, range(len(given)))]
        require(by_label.keys() == {*labels}, "class_names must map each label from 0 to its name")
        given = [by_label[label] for label in labels]
    if isinstance(given, str | bytes | set | frozenset) or not hasattr(given, "__len__"):
        raise TypeError("class_names must be a list, in the order of the labels")
    return tuple(map(str, given.tolist() if hasattr(given, "tolist") else given))
