"""examples/evaluate.py under torchrun."""

from support.examples import EXAMPLES, TORCHRUN, python


def test_a_padding_sampler_on_two_ranks_gives_scikit_learns_answers(rig):
    rig.serve()
    _, *rows, last = python(*TORCHRUN, EXAMPLES / "evaluate.py", run=rig.run).splitlines()
    names, ours, theirs = zip(*map(str.split, rows), strict=True)
    assert names == ("count", "accuracy", "f1", "mcc", "auroc")
    assert ours == theirs and ours[0] == "203"
    assert last == "repeats dropped: 1"
    assert rig.reader().by_worker(0, "val/count") == {"0": 102, "1": 102}
