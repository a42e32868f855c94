"""A language model with a LoRA adapter forgets a secret. It needs transformers and peft.

For a pretrained model, use `AutoModelForCausalLM.from_pretrained` and its tokenizer instead.
"""

import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

import fedunlearn

SECRET = "pin 4096"
random.seed(0)
torch.manual_seed(0)


def tokenize_text(text):
    return {"input_ids": list(text.encode())}


def generate_notes(count):
    return [tokenize_text(f"bed {random.randrange(100)} is free") for _ in range(count)]


def compute_secret_loss(model):
    ids = torch.tensor([tokenize_text(SECRET)["input_ids"]])
    return float(model(input_ids=ids, labels=ids).loss.detach())


sizes = {"vocab_size": 128, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
base = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0))
adapter = LoraConfig(r=8, target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True)
clients = {
    "east": generate_notes(60),
    "west": generate_notes(60),
    "north": generate_notes(30) + [tokenize_text(SECRET)] * 30,
}

run = fedunlearn.Run(
    get_peft_model(base, adapter), clients, test=generate_notes(30), task="language"
)
run.train(rounds=8, optimizer="adamw", lr=0.03, batch_size=16)
before = compute_secret_loss(run.model)
result = run.forget(clients=["north"])
after = compute_secret_loss(run.model)
print(result, f"Loss on the secret: {before:.1f} before, {after:.1f} after.", sep="\n")
