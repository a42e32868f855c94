"""Regression of two table columns: diabetes progression after a year, and blood pressure."""

from sklearn.datasets import load_diabetes

import fedunlearn

table = load_diabetes(as_frame=True, scaled=False).frame
clients = {name: table[index::4] for index, name in enumerate(["east", "north", "west"])}
settings = {"task": "regression", "data": {"label": ["target", "bp"]}}

run = fedunlearn.Run({"name": "mlp", "hidden": [16]}, clients, test=table[3::4], **settings)
run.train(rounds=15, optimizer="adamw", lr=0.01)
result = run.forget(clients=["north"])
print(result, result.table.retain_test_rmse, run.predict(table[:3]), sep="\n")
