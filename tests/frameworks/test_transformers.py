import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
import transformers
from pytest import approx

import runfold
from support.pickles import unpickled
from support.servers import free_port

TINY = {
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
GPT2 = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 2}
T5 = {"vocab_size": 20, "d_model": 8, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))


def trainer_for(model, *, per_token=True, callback=None, **arguments):
    def collate(rows):
        tokens = torch.randint(1, 20, (len(rows), 4 + rows[0] % 5))
        return {"input_ids": tokens, "labels": tokens if per_token else tokens[:, 0] % 2}

    defaults = {"max_steps": 2, "logging_steps": 2, "save_strategy": "no"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "remove_unused_columns": False}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(
            "out", per_device_train_batch_size=3, **quiet, **defaults | arguments
        ),
        collate,
        train_dataset=list(range(60)),
        eval_dataset=list(range(4)),
        callbacks=[callback or runfold.TransformersCallback("run")],
    )


@pytest.mark.timeout(300)
def test_two_ranks_with_unequal_batches_give_the_mean_over_all_tokens(rig, two_ranks):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    ledgers = two_ranks("transformers_job.py", *torchrun, f"--master-port={free_port()}")
    reader = rig.drain()
    results = list(reader.history())
    assert [(r.iteration, r.workers, r.status) for r in results] == [
        (2, 2, "complete"),
        (4, 2, "complete"),
    ]
    for result, start in zip(results, (0, 4), strict=True):
        own = [np.concatenate(ledger[start : start + 4]) for ledger in ledgers]
        assert result["train/loss"] == approx(np.nanmean(np.concatenate(own)), rel=1e-5)
        by_rank = reader.by_worker(result.iteration, "train/loss")
        assert list(by_rank.values()) == approx(list(map(np.nanmean, own)), rel=1e-5)
        assert result["train/tokens:delta"] == sum(map(len, own))
        assert result["trainer/loss:count"] == 1
        assert result["time/data_wait:slowest"] == "1"
        waits = reader.by_worker(result.iteration, "time/data_wait")
        assert waits["0"] < waits["1"] / 2
        assert result["time/step:count"] == 4
    assert "train/loss:nan" not in results[0]
    assert results[1]["train/loss:nonfinite_workers"] == ["1"]
    assert np.isfinite(results[1]["trainer/loss"])  # The Trainer's own log hides the NaN.


@pytest.mark.parametrize(
    ("model", "config", "options", "predicts"),
    [
        ("LlamaForCausalLM", "LlamaConfig", TINY, "next"),
        ("GPT2LMHeadModel", "GPT2Config", GPT2, "next"),
        ("BertForMaskedLM", "BertConfig", TINY, "same"),  # It ignores `num_items_in_batch`.
        ("ModernBertForMaskedLM", "ModernBertConfig", TINY, "same"),  # It divides by that.
        ("T5ForConditionalGeneration", "T5Config", T5, "same"),
        ("LlamaForSequenceClassification", "LlamaConfig", TINY, "class"),
    ],
)
def test_the_loss_is_the_true_mean_however_a_model_scales_it(
    rig, failures, model, config, options, predicts
):
    model = getattr(transformers, model)(getattr(transformers, config)(**options))
    losses = []

    def write_down(module, args, inputs, output):
        logits, labels = output.logits.detach(), inputs["labels"]
        if predicts == "next":
            logits, labels = logits[:, :-1], labels[:, 1:]
        flat = logits.flatten(end_dim=-2), labels.flatten()
        losses.extend(torch.nn.functional.cross_entropy(*flat, reduction="none").tolist())

    model.register_forward_hook(write_down, with_kwargs=True)
    trainer_for(model, per_token=predicts != "class", gradient_accumulation_steps=3).train()
    result = rig.drain().get(2)
    assert result["train/loss"] == approx(np.mean(losses), rel=1e-5)
    assert result["train/samples" if predicts == "class" else "train/tokens"] == len(losses)
    assert failures() == []


def test_a_resume_archives_what_came_after_the_checkpoint(rig, failures):
    trainer_for(llama(), max_steps=6, save_strategy="steps", save_steps=3).train()
    trainer_for(llama(), max_steps=5).train(resume_from_checkpoint="out/checkpoint-3")
    reader = rig.drain()
    steps = {r.iteration: (r["time/step:count"], r.attempt) for r in reader.history()}
    assert steps == {2: (2, 0), 3: (1, 0), 4: (1, 1), 5: (1, 1)}
    assert reader.get(4)["time/data_wait:count"] == 1
    assert rig.reader(attempt=0).latest().iteration == 6
    assert failures() == []


def test_evaluations_are_filed_under_their_step_and_stay_out_of_the_training_loss(rig, failures):
    callback = runfold.TransformersCallback("run", every_n_steps=1)
    trainer = trainer_for(
        llama(), callback=callback, max_steps=3, eval_strategy="steps", eval_steps=2
    )
    trainer.train()
    own = trainer.evaluate(metric_key_prefix="eval_later")
    reader = rig.drain()
    assert [r["train/loss:count"] for r in reader.history()] == [1, 1, 1]
    assert "eval/loss" in reader.get(2) and "eval/loss" not in reader.get(1)
    assert reader.get(3)["eval/later_loss"] == own["eval_later_loss"]
    assert reader.latest().attempt == 0
    assert reader.config()["max_steps"] == 3
    assert not trainer.model._forward_hooks and "get_batch_samples" not in vars(trainer)
    assert failures() == []


def test_a_compiled_model_gives_the_same_loss(rig, failures):
    for worker, backend in enumerate((None, "aot_eager")):
        torch.manual_seed(0)
        callback = runfold.TransformersCallback("run", worker=worker, world_size=2)
        arguments = {"torch_compile_backend": backend, "gradient_accumulation_steps": 2}
        trainer_for(llama(), callback=callback, max_steps=1, **arguments).train()
    plain, compiled = rig.drain().by_worker(1, "train/loss").values()
    assert compiled == approx(plain, rel=1e-4)
    assert failures() == []


def test_a_copy_of_the_model_logs_nothing(rig):
    class Teacher(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            tokens = torch.ones((1, 4), dtype=int)
            copy.deepcopy(model)(input_ids=tokens, labels=tokens)

    trainer = trainer_for(llama())
    trainer.add_callback(Teacher)
    trainer.train()
    assert rig.drain().get(2)["train/loss:count"] == 2


def test_a_loss_computed_outside_the_model_warns_once_and_training_goes_on(rig, failures):
    assert trainer_for(llama(), label_smoothing_factor=0.1).train().global_step == 2
    result = rig.drain().get(2)
    assert "trainer/loss" in result and "train/loss" not in result
    (warning,) = failures()
    assert "no loss" in warning


BY_HAND = {
    "mean": lambda each, total: each.mean(),
    "own count": lambda each, total: each.sum() / torch.ones_like(each).sum(),
    "total": lambda each, total: each.sum() / total,
    "total as a number": lambda each, total: each.sum() / total.item(),
    "total first": lambda each, total: (each / total.float()).sum(),
}


@pytest.mark.parametrize("reduce", BY_HAND.values(), ids=BY_HAND)
def test_a_loss_that_a_model_reduces_by_hand_is_the_true_mean(rig, failures, reduce):
    losses = []

    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(20, 20)

        def forward(self, input_ids, labels, **kwargs):
            flat = self.table(input_ids).flatten(end_dim=1), labels.flatten()
            each = torch.nn.functional.cross_entropy(*flat, reduction="none")
            losses.extend(each.tolist())
            return {"loss": reduce(each, kwargs["num_items_in_batch"])}

    trainer_for(Own(), gradient_accumulation_steps=3).train()
    assert rig.drain().get(2)["train/loss"] == approx(np.mean(losses), rel=1e-5)
    assert failures() == []


def test_activations_that_can_be_fetched_only_once_are_left_to_the_backward_pass(rig, failures):
    for worker, hooks in enumerate([(torch.detach, torch.detach), (lambda t: [t], list.pop)]):
        torch.manual_seed(0)
        callback = runfold.TransformersCallback("run", worker=worker, world_size=2)
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            trainer_for(llama(), callback=callback, gradient_accumulation_steps=2).train()
    plain, offloaded = rig.drain().by_worker(2, "train/loss").values()
    assert plain == offloaded == approx(np.log(20), rel=0.05)  # An untrained model guesses.
    assert failures() == []


def test_a_batch_with_no_labelled_token_is_no_nan(rig, failures):
    trainer = trainer_for(llama(), gradient_accumulation_steps=2)
    collate, numbers = trainer.data_collator, itertools.count()

    def first_unlabelled(rows):
        batch = collate(rows)
        return batch if next(numbers) else batch | {"labels": batch["labels"] * 0 - 100}

    trainer.data_collator = first_unlabelled
    trainer.train()
    result = rig.drain().get(2)
    assert result["train/loss:count"] == 3 and "train/loss:nan" not in result
    assert failures() == []


def test_the_callback_and_the_model_can_be_copied_while_training(rig, failures):
    callback = runfold.TransformersCallback("run")

    class Copier(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, *, model, **_):
            pickle.loads(pickle.dumps(model))
            for twin in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
                twin.on_train_end(args, state, control)

    trainer = trainer_for(llama(), callback=callback)
    trainer.add_callback(Copier)
    trainer.train()
    result = rig.drain().get(2)
    assert result["train/loss:count"] == result["time/data_wait:count"] == 2
    assert failures() == []


def test_a_callback_pickled_by_the_first_release_works(pickled):
    trainer_for(llama(), callback=unpickled("transformers"), max_steps=3, logging_steps=9).train()
    assert {r.iteration: r["train/loss:count"] for r in pickled.drain().history()} == {2: 2, 3: 1}
