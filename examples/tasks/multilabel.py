"""Multilabel classification with five labels, trained with FedProx."""

from sklearn.datasets import make_multilabel_classification

import fedunlearn

x, y = make_multilabel_classification(2000, length=100, allow_unlabeled=False, random_state=0)
x = (x - x.mean(0)) / x.std(0)
clients = {name: (x[index::4], y[index::4]) for index, name in enumerate(["east", "north", "west"])}

run = fedunlearn.Run("mlp", clients, test=(x[3::4], y[3::4]), task="multilabel")
run.train(rounds=10, optimizer="adam", strategy="fedprox")
result = run.forget(clients=["north"])
print(result, result.table.retain_test_f1, sep="\n")
