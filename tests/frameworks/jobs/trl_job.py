"""TRL's trainers on two ranks under torchrun, with TensorBoard's callback beside ours.

Each rank writes down how many tokens each of its batches has trained on.
"""

import json
import os
import random

import datasets
import tokenizers
import torch
import transformers
import trl

import runfold

WORDS = ["<pad>", "<eos>", *"abcdefgh"]
rng, ledger = random.Random(0), {}


def tokenizer():
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>")
    plain = tokenizers.Tokenizer(words)
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="<pad>", eos_token="<eos>"
    )


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def texts(*columns):
    def text():
        return "".join(f" {word}" for word in rng.choices(WORDS[2:], k=rng.randint(1, 6)))

    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(32)])


def count_a(completions, **_):
    return [float(text.count("a")) for text in completions]


def train(run, name, kind, data, settings, resume_from=None, **more):
    os.environ["TENSORBOARD_LOGGING_DIR"] = f"logs/{name}"
    arguments = getattr(trl, f"{kind}Config")(
        f"out-{name}",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        ddp_backend="gloo",
        learning_rate=0.01,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        report_to="tensorboard",
        disable_tqdm=True,
        **{"max_steps": 4} | settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=(model := llama()),
        args=arguments,
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer(),
        callbacks=[runfold.TransformersCallback(run)],
        **more,
    )
    counts = ledger[name] = []

    def write_down(module, inputs, output):
        if module.training and torch.is_grad_enabled():
            counts.append(int(output.label_mask.sum()))

    model.register_forward_hook(write_down)
    trainer.train(resume_from_checkpoint=resume_from)


pairs = texts("prompt", "completion")
train("sft", "sft", "SFT", pairs, {"max_steps": 6})
train("sft", "sft-resumed", "SFT", pairs, {}, resume_from="out-sft/checkpoint-2")
train("dpo", "dpo", "DPO", texts("prompt", "chosen", "rejected"), {}, ref_model=llama())
generation = {"num_generations": 2, "max_completion_length": 4, "num_iterations": 2}
train("grpo", "grpo", "GRPO", texts("prompt"), generation, reward_funcs=count_a)
with open(f"ledger-{os.environ['RANK']}.json", "w") as file:
    json.dump(ledger, file)
torch.distributed.barrier()
