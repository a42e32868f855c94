"""Shaped like quickstart-huggingface: ragged token rows, a collator, and a fixed learning rate."""

import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import BatchEncoding, BertConfig, BertForSequenceClassification

import fedunlearn  # added
from tests.flower_apps.harness import build_reply

app = ClientApp()


def build_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 16}
    config = BertConfig(vocab_size=20, num_hidden_layers=1, num_attention_heads=1, **sizes)
    return BertForSequenceClassification(config)


def collate_rows(rows):
    tokens = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
    labels = torch.tensor([row["labels"] for row in rows])
    return BatchEncoding(
        {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}
    )


def load_data(context):
    generator, rows = torch.Generator().manual_seed(context.node_config["partition-id"]), []
    for index in range(72):
        tokens = torch.randint(1, 10, (5 + index % 7,), generator=generator) + 10 * (index % 2)
        mask = [1] * len(tokens)
        rows.append({"input_ids": tokens.tolist(), "attention_mask": mask, "labels": index % 2})
    training_loader = DataLoader(rows[:48], 16, shuffle=True, collate_fn=collate_rows)
    return training_loader, DataLoader(rows[48:], 16, collate_fn=collate_rows)


@app.train()
def train_model(message, context):
    model, (loader, _) = build_model(), load_data(context)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.AdamW(model.train().parameters(), 0.02)
    for batch in loader:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return build_reply(message, model.state_dict(), num_examples=len(loader))


fedunlearn.add_unlearning(app, model=build_model(), data=load_data)  # added


def run_server(grid, run_directory):
    model, strategy = build_model(), FedAvg(fraction_evaluate=0)
    strategy = fedunlearn.wrap_strategy(strategy, model=model, dir=run_directory, nodes=3)  # added
    strategy.start(grid=grid, initial_arrays=ArrayRecord(model.state_dict()), num_rounds=5)
    strategy.forget(grid, clients=["1"])  # added
    return strategy
