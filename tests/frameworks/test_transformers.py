import copy
import itertools
import pickle
import re
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from pytest import approx

import runfold
from support.beside import assert_shows, tensorboard_points
from support.pickles import unpickled
from support.ports import free_port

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


def trainer_for(model, *, per_token=True, callback=None, kind=transformers.Trainer, **arguments):
    def collate(rows):
        tokens = torch.randint(1, 20, (len(rows), 4 + rows[0] % 5))
        return {"input_ids": tokens, "labels": tokens if per_token else tokens[:, 0] % 2}

    defaults = {"max_steps": 2, "logging_steps": 2, "save_strategy": "no"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "remove_unused_columns": False}
    return kind(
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


class Scaled(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        loss, outputs = super().compute_loss(model, inputs, True, **kwargs)
        return (0.1 * loss, outputs) if return_outputs else 0.1 * loss


class Twice(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.log({"passes": torch.tensor(2)})
        return model(**inputs).loss + model(**inputs).loss


@pytest.mark.parametrize(
    "arguments",
    [
        {"kind": Scaled},
        {"kind": Twice},
        {"label_smoothing_factor": 0.1},
        {"kind": partial(transformers.Trainer, compute_loss_func=lambda o, *_, **__: o[0].sum())},
    ],
    ids=["scaled", "two passes", "smoothed", "compute_loss_func"],
)
def test_a_loss_computed_outside_the_model_is_the_one_that_is_trained(rig, failures, arguments):
    trainer = trainer_for(llama(), gradient_accumulation_steps=3, logging_steps=1, **arguments)
    tokens, step = [], trainer.training_step
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: tokens.append(inputs["input_ids"][:, 1:].numel()), with_kwargs=True
    )
    trainer.train()
    results = list(rig.drain().history(start=1))
    shown = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    assert [result["train/loss"] for result in results] == approx(shown)
    assert results[-1]["train/tokens"] == sum(tokens) / (2 if type(trainer) is Twice else 1)
    assert trainer.training_step == step
    assert failures() == []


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


OWN_KEYS = ("train/loss", "train/tokens", "time/")


def beside_tensorboard(monkeypatch, folder="board", **arguments):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", folder)
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
    defaults = {"report_to": "tensorboard", "max_steps": 5, "save_steps": 2, **evaluating}
    return trainer_for(llama(), **defaults | arguments)


def as_ours(points):
    """What is under `train/` in TensorBoard is under `trainer/` here."""
    return {(step, re.sub("^train/", "trainer/", tag)): v for (step, tag), v in points.items()}


def test_every_key_and_step_of_the_trainers_own_logger_is_there(rig, failures, monkeypatch):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "a_loss"}
    more = {"eval_on_start": True, "include_num_input_tokens_seen": "all"}
    trainer = beside_tensorboard(monkeypatch, **best, **more)
    trainer.eval_dataset = {"a": [0, 1], "b": [2]}
    trainer.add_callback(transformers.EarlyStoppingCallback(3))
    trainer.train()
    assert_shows(rig.drain(), as_ours(tensorboard_points("board")), but_for=OWN_KEYS)
    assert failures() == []


def test_a_resumed_job_shows_what_the_trainers_own_logger_does(rig, failures, monkeypatch):
    beside_tensorboard(monkeypatch, "first", max_steps=4).train()
    beside_tensorboard(monkeypatch, "second").train(resume_from_checkpoint="out/checkpoint-2")
    before = {key: v for key, v in tensorboard_points("first").items() if key[0] <= 2}
    points = before | tensorboard_points("second")
    assert_shows(rig.drain(), as_ours(points), but_for=OWN_KEYS)
    assert failures() == []


def test_a_script_run_again_shows_only_what_its_own_logger_does(rig, apart, monkeypatch):
    apart(lambda: beside_tensorboard(monkeypatch, "first").train())
    other_steps = {"logging_steps": 3, "eval_steps": 3, "save_steps": 3, "max_steps": 3}
    apart(lambda: beside_tensorboard(monkeypatch, "second", **other_steps).train())
    assert_shows(rig.drain(), as_ours(tensorboard_points("second")), but_for=OWN_KEYS)


def test_later_evaluations_at_a_step_get_keys_of_their_own(rig, failures):
    callback = runfold.TransformersCallback("run")
    trainer = trainer_for(llama(), callback=callback, eval_strategy="steps", eval_steps=2)
    trainer.train()
    later = [trainer.evaluate(rows)["eval_loss"] for rows in ([0], [1, 2])]
    predicted = [trainer.predict(rows).metrics["test_loss"] for rows in ([3], [4])]
    callback.metrics.log_value("by hand", 9)
    callback.metrics.close()
    result = rig.drain().get(2)
    curve = next(log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log)
    assert [result[f"eval/loss{mark}"] for mark in ("", "#2", "#3")] == [curve, *later]
    assert [result["test/loss"], result["test/loss#2"], result["by hand"]] == [*predicted, 9]
    assert not any(name.startswith("trainer/epoch#") for name in result)
    assert failures() == []


def test_a_value_of_ones_own_at_the_end_of_training_goes_to_the_last_step(rig):
    class Last(transformers.TrainerCallback):
        def on_train_end(self, *_, **__):
            callback.metrics.log_value("last", 1)

    trainer = trainer_for(llama(), callback=Last())
    trainer.add_callback(callback := runfold.TransformersCallback("run"))
    trainer.train()
    assert [(r.iteration, r["last"]) for r in rig.drain().history()] == [(2, 1)]


def test_an_evaluation_before_training_is_kept(rig):
    trainer = trainer_for(llama())
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert rig.drain().get(0)["eval/loss"] == before


def test_tensors_lists_and_text_that_the_trainer_logs_are_kept(rig, failures):
    trainer = trainer_for(llama())
    trainer.train()
    trainer.log({"a": torch.tensor([1.5]), "b": np.float32(2), "c": np.arange(2), "d": "text"})
    result = rig.drain().get(2)
    assert [result[f"trainer/{name}"] for name in "abcd"] == [1.5, 2, [0, 1], "text"]
    assert failures() == []


def test_the_config_keeps_out_the_tokens_that_the_trainer_hides(rig):
    trainer_for(llama(), hub_token="hf_secret").train()
    assert "hf_secret" not in str(rig.drain().config())


@pytest.mark.parametrize("fails_at", [0, 1, 3])
def test_a_retry_with_a_smaller_batch_counts_only_its_own_steps(rig, failures, fails_at):
    trainer = trainer_for(llama(), auto_find_batch_size=True, max_steps=4, logging_steps=4)
    tokens = []

    def run_out_of_memory(model, args, inputs):
        if len(inputs["input_ids"]) == 3 and trainer.state.global_step == fails_at:
            tokens.clear()
            raise RuntimeError("CUDA out of memory.")
        tokens.append(inputs["input_ids"][:, 1:].numel())

    trainer.model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
    trainer.train()
    (result,) = rig.drain().history()
    assert (result.iteration, result["train/loss:count"]) == (4, 4)
    assert result["train/tokens"] == sum(tokens)
    if fails_at:
        assert rig.reader(attempt=0).get(fails_at)["train/loss:count"] == fails_at
    assert failures() == []


def test_each_trial_of_a_search_is_a_run_of_its_own(rig, failures):
    kind = partial(transformers.Trainer, model_init=llama)
    trainer = trainer_for(None, kind=kind)
    trials = []

    def space(trial):
        trials.append(trial)
        return {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-1)}

    best = trainer.hyperparameter_search(space, n_trials=2, backend="optuna")
    trainer.train()
    assert [r.attempt for r in rig.drain().history()] == [0]
    for trial in trials:
        reader = runfold.Reader(f"run-{trial.number}")
        assert reader.config()["learning_rate"] == trial.params["learning_rate"]
        assert reader.get(2)["train/loss:count"] == 2
    assert runfold.Reader(f"run-{best.run_id}").get(2)["eval/loss"] == best.objective
    assert failures() == []
