"""Forget a client of a pretrained model that is mostly frozen. This downloads three models."""

import time
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pandas as pd
import torch

import fedunlearn
from benchmarks.scenarios import format_markdown
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.data import builtin
from fedunlearn.federation.server.executor import MessageExecutor
from fedunlearn.federation.server.transport import Transport
from fedunlearn.messages import serialization
from fedunlearn.runtime.engines.executor import SimulationExecutor

CLIENT_COUNT = 4


def build_distilgpt2(data_root):
    """Build a language model with LoRA. Each client has the answers on four of TOFU's authors."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    answers = pd.read_csv(data_root / "tofu.csv").answer[: 80 * CLIENT_COUNT]
    tokens = AutoTokenizer.from_pretrained(name)(list(answers), truncation=True, max_length=16)
    samples = [{"input_ids": token_ids} for token_ids in tokens["input_ids"]]
    adapter = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), adapter)
    clients = {str(index): samples[80 * index : 80 * index + 80] for index in range(CLIENT_COUNT)}
    train = {"optimizer": "adamw", "lr": 0.005, "batch_size": 16, "rounds": 8}
    return model, clients, {"task": "language", "train": train}


def build_distilbert(data_root):
    """Build a classifier with LoRA, which distinguishes passages of Shakespeare and of TOFU."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name, class_size = "distilbert/distilbert-base-uncased", 40 * CLIENT_COUNT
    texts = [
        *pd.read_csv(data_root / "shakespeare.csv")
        .text.dropna()
        .sample(class_size, random_state=0),
        *pd.read_csv(data_root / "tofu.csv").answer.sample(class_size, random_state=0),
    ]
    tokens = AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=12)
    samples = [
        {"input_ids": token_ids, "label": index // class_size}
        for index, token_ids in enumerate(tokens["input_ids"])
    ]
    adapter = LoraConfig(r=4, target_modules=["q_lin", "v_lin"], task_type="SEQ_CLS")
    model = get_peft_model(AutoModelForSequenceClassification.from_pretrained(name), adapter)
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad &= "pre_classifier" not in parameter_name
    clients = {str(index): samples[index::CLIENT_COUNT] for index in range(CLIENT_COUNT)}
    train = {"optimizer": "adamw", "lr": 0.003, "batch_size": 16, "rounds": 8}
    return model, clients, {"train": train}


def build_resnet18(data_root):
    """Build a linear probe on 1,200 images of CIFAR-10, upsampled to 128×128."""
    import timm

    (pixels, labels), _ = builtin.load_pixels(DataConfig(name="cifar10", root=str(data_root)))
    x = torch.from_numpy(builtin.normalize_pixels("cifar10", pixels[:1200]))
    x, y = torch.nn.functional.interpolate(x, 128, mode="bilinear"), labels[:1200].astype(np.int64)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    model.requires_grad_(False).fc.requires_grad_(True)
    clients = {
        str(index): (x[index::CLIENT_COUNT], y[index::CLIENT_COUNT])
        for index in range(CLIENT_COUNT)
    }
    return model, clients, {}


# Each returns the model, the clients, the run's settings and the method.
BUILDERS = {
    "distilgpt2": build_distilgpt2,
    "distilbert": build_distilbert,
    "resnet18": build_resnet18,
}


def time_forward_pass(model, clients):
    """Return the seconds of one forward pass over the samples of all clients."""
    start_time = time.perf_counter()
    with torch.no_grad():
        for x, _ in clients.values():
            for batch in x.split(128):
                model.eval()(batch)
    return time.perf_counter() - start_time


def measure_model(name, data_root):
    """Return the table row of the model `name`."""
    torch.manual_seed(0)
    model, clients, settings = BUILDERS[name](data_root)
    message_sizes, send_messages = [], Transport.send_messages

    def record_and_send(self, messages):
        message_sizes.extend(map(serialization.get_message_size, messages))
        return send_messages(self, messages)

    with (
        TemporaryDirectory() as directory,
        mock.patch.object(Transport, "send_messages", record_and_send),
        mock.patch.object(SimulationExecutor, "execute_query", MessageExecutor.execute_query),
    ):
        engine = {"name": "inline", "threads": 1}
        run = fedunlearn.Run(
            model, clients, dir=directory, engine=engine, data={"holdout": 0.2}, **settings
        )
        run.train()
        start_time = time.perf_counter()
        result = run.forget(clients=["0"], accept=True)
        seconds = time.perf_counter() - start_time
    before, after = result.details.models
    metric = f"held_out_{result.details.score}"
    trainable_bytes = sum(tensor.nbytes for tensor in model.parameters() if tensor.requires_grad)
    frozen_bytes = sum(tensor.nbytes for tensor in model.parameters()) - trainable_bytes
    duration = f"{seconds:.0f} s"
    if name == "resnet18":
        duration += f", {seconds / time_forward_pass(model, clients):.1f} passes"
    return {
        "Model": name,
        "Frozen, MB": f"{frozen_bytes / 1e6:.0f}",
        "Trainable, MB": f"{trainable_bytes / 1e6:.2f}",
        "Largest message, MB": f"{max(message_sizes) / 1e6:.2f}",
        "Request, MB": f"{after.cost.bytes / 1e6:.0f}",
        "Request, time": duration,
        "Held-out score": f"{before.metrics[metric]:.1f} / {after.metrics[metric]:.1f}",
        "Removal": after.removal,
        "Quality": after.quality,
    }


def main(runner):
    """Yield the table."""
    torch.set_num_threads(1)
    rows = [measure_model(name, runner.data_root) for name in BUILDERS]
    yield "pretrained", format_markdown(pd.DataFrame(rows))
