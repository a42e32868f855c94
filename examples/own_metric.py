"""A custom metric and a custom membership attack, for `audit.metrics` and `audit.attacks`."""

import torch.nn.functional as F

import fedunlearn


def agreement(model, data):
    """The percentage of forget rows whose predicted class matches the retrained model's."""
    predicted = data.predict(model, data.forget).argmax(1)
    expected = data.predict(data.retrained, data.forget).argmax(1)
    return 100 * (predicted == expected).float().mean()


def low_entropy(model, rows, data):
    """Scores a row as a training row if the model's prediction has low entropy."""
    log_p = F.log_softmax(data.predict(model, rows), 1)
    return (log_p.exp() * log_p).sum(1)


if __name__ == "__main__":
    run = fedunlearn.Run("mlp", data="digits", partition={"clients": 3}, train={"rounds": 10})
    audit = {"metrics": [agreement], "attacks": [low_entropy], "relapse_rounds": 0}
    result = run.compare(["reset", "finetune"], clients=["0"], audit=audit)
    print(result.table[["agreement", "low_entropy_auc"]])
