"""A pretrained backbone with frozen layers. It needs timm, which downloads the weights."""

import timm
import torch
from sklearn.datasets import load_digits

import fedunlearn

torch.manual_seed(0)
digits = load_digits()
x = torch.tensor(digits.images[:600, None] / 8 - 1).float()
x = torch.nn.functional.interpolate(x, 32, mode="bilinear").expand(-1, 3, -1, -1)
y = digits.target[:600]

model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
model.requires_grad_(False)
for module in (model.layer2, model.fc):
    module.requires_grad_(True)

clients = {name: (x[index::4], y[index::4]) for index, name in enumerate("abc")}
run = fedunlearn.Run(model, clients, test=(x[3::4], y[3::4]))
run.train(rounds=8, lr=0.05, batch_size=32)
result = run.forget(classes=[7])
print(result, result.table, sep="\n")
