"""examples/ddp.py under torchrun, against the same training in one process."""

import runpy

import torch
from pytest import approx
from torch.nn.functional import cross_entropy

from support.examples import EXAMPLES, TORCHRUN, TRAINED, python


def test_ddp_reports_the_loss_of_all_tokens_taken_as_one_batch(rig):
    output = python(*TORCHRUN, EXAMPLES / "ddp.py", "--iterations", 8, run=rig.run)
    history = list(rig.drain().history())
    assert TRAINED.fullmatch(output)
    assert [(r.status, r.workers) for r in history] == [("complete", 2)] * 8

    # The same training in one process, with neither DDP nor weights.
    example = runpy.run_path(EXAMPLES / "ddp.py")
    model, total = example["make_model"](), 0
    optimizer = torch.optim.Adam(model.parameters(), example["LEARNING_RATE"])
    for result in history:
        batches = [example["make_batch"](rank, result.iteration) for rank in (0, 1)]
        tokens, targets = map(torch.cat, zip(*batches, strict=True))
        total += len(tokens)
        unweighted = sum(cross_entropy(model(x), y) for x, y in batches) / 2
        assert result["loss"] == approx(cross_entropy(model(tokens), targets).item(), rel=1e-4)
        assert result["loss_unweighted"] == approx(unweighted.item(), rel=1e-4)
        assert (result["loss:weight"], result["tokens"]) == (len(tokens), total)
        optimizer.zero_grad()
        unweighted.backward()
        optimizer.step()
    assert history[-1]["loss"] > 1.01 * history[-1]["loss_unweighted"]
