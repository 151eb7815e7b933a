"""Two ranks under torchrun. Each writes down its tokens' losses, for the test to check."""

import json
import math
import os
import time

import torch
import transformers

import runfold

RANK = int(os.environ["RANK"])
ledger = []


class Model(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, **kwargs):
        output = super().forward(input_ids=input_ids, labels=labels, **kwargs)
        logits = output.logits.detach()[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
        losses = losses[labels[:, 1:] != -100]
        if (RANK, len(ledger)) == (1, 5):  # Added, so that the gradients stay finite.
            output["loss"], losses = output.loss + math.nan, losses + math.nan
        ledger.append(losses.tolist())
        return output


def collate(rows):
    if RANK == 1:
        time.sleep(0.25)
    tokens = torch.randint(20, (len(rows) + 2 * RANK, 4 + 6 * RANK + rows[0] % 3))
    labels = tokens.clone()
    labels[0, -2:] = -100
    return {"input_ids": tokens, "labels": labels}


config = transformers.LlamaConfig(
    vocab_size=20,
    hidden_size=8,
    intermediate_size=8,
    num_hidden_layers=1,
    num_attention_heads=2,
    initializer_range=0.5,
)
arguments = transformers.TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=4,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    logging_steps=2,
    save_strategy="no",
    remove_unused_columns=False,
    disable_tqdm=True,
)
transformers.Trainer(
    Model(config),
    arguments,
    collate,
    train_dataset=list(range(64)),
    callbacks=[runfold.TransformersCallback("run")],
).train()
with open(f"ledger-{RANK}.json", "w") as file:
    json.dump(ledger, file)
