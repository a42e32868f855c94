"""Small models that are edge cases for curvature. Each builder returns (model, inputs)."""

import torch
import torch.nn.functional as F
from torch import nn


class LambdaModule(nn.Module):
    """A module with the given attributes, whose forward pass is `forward_function(self, x)`."""

    def __init__(self, forward_function, **layers_by_name):
        super().__init__()
        self.forward_function = forward_function
        for name, part in layers_by_name.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.forward_function(self, x)


def draw_inputs(*shape):
    return torch.randn(5, *shape)


def draw_tokens():
    return torch.randint(6, (5, 4))


def build_residual_in_place_case():
    def forward_function(m, x):
        x = m.stem(x).relu_()
        out = m.norm(m.conv(x))
        out += x
        return m.head(out.relu_().mean((2, 3)))

    layers_by_name = {"stem": nn.Conv2d(2, 4, 3), "conv": nn.Conv2d(4, 4, 3, padding=1)}
    return LambdaModule(
        forward_function, norm=nn.BatchNorm2d(4), head=nn.Linear(4, 3), **layers_by_name
    ), draw_inputs(2, 6, 6)


def build_in_place_sequence_case():
    layers = nn.Linear(3, 4), nn.ReLU(True), nn.LayerNorm(4), nn.Flatten(), nn.Linear(24, 3)
    return nn.Sequential(*layers), draw_inputs(6, 3)


def build_sequence_first_case():
    def forward_function(m, x):
        return m.head(m.norm(m.inner(x.transpose(0, 1))).tanh()[1])

    model = LambdaModule(
        forward_function, inner=nn.Linear(3, 4), norm=nn.LayerNorm(4), head=nn.Linear(4, 3)
    )
    return model, draw_inputs(2, 3)


def build_folded_frames_case():
    def forward_function(m, x):
        frames = m.norm(m.conv(x.flatten(0, 1))).tanh()
        return m.head(frames.reshape(len(x), -1))

    model = LambdaModule(
        forward_function, conv=nn.Conv2d(2, 4, 3), norm=nn.GroupNorm(2, 4), head=nn.Linear(48, 3)
    )
    return model, draw_inputs(3, 2, 4, 4)


def build_interleaved_samples_case():
    def forward_function(m, x):
        rows = m.inner(x.transpose(0, 1).reshape(-1, 3)).tanh()
        return m.head(rows.reshape(4, len(x), -1).sum(0))

    return LambdaModule(forward_function, inner=nn.Linear(3, 4), head=nn.Linear(4, 3)), draw_inputs(
        4, 3
    )


def build_reused_layers_case():
    def forward_function(m, x):
        x = m.norm(m.conv(m.norm(m.conv(x)).tanh())).mean(2)
        return m.head(m.inner(m.inner(x).tanh()))

    layers_by_name = {
        "conv": nn.Conv1d(4, 4, 3),
        "norm": nn.BatchNorm1d(4),
        "inner": nn.Linear(4, 4),
    }
    return LambdaModule(forward_function, head=nn.Linear(4, 3), **layers_by_name), draw_inputs(4, 9)


def build_tied_embedding_case():
    model = LambdaModule(
        lambda m, x: m.head(m.table(x).tanh().mean(1)),
        table=nn.Embedding(6, 4),
        head=nn.Linear(4, 6),
    )
    model.head.weight = model.table.weight
    return model, draw_tokens()


def build_padded_embedding_case():
    def forward_function(m, x):
        x = (
            m.table(x)
            + m.table(x.flip(1)) * 2
            + m.positions(torch.arange(x.shape[1], device=x.device))
        )
        return m.head(x.tanh().mean(1))

    layers_by_name = {"table": nn.Embedding(6, 4, padding_idx=0), "positions": nn.Embedding(4, 4)}
    return LambdaModule(forward_function, head=nn.Linear(4, 3), **layers_by_name), draw_tokens()


def build_direct_weight_use_case():
    def forward_function(m, x):
        return m.head(m.inner(x).tanh() @ m.inner.weight * m.scale)

    layers_by_name = {
        "inner": nn.Linear(3, 4),
        "head": nn.Linear(3, 3),
        "scale": nn.Parameter(torch.ones(3)),
    }
    return LambdaModule(forward_function, **layers_by_name), draw_inputs(3)


def build_partly_frozen_case():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    model[0].requires_grad_(False)
    model[2].weight.requires_grad_(False)
    return model, draw_inputs(3)


def build_contiguous_layout_case():
    def forward_function(m, x):
        return m.head(F.max_pool2d(m.conv(x), 2).view(len(x), -1))

    return LambdaModule(
        forward_function, conv=nn.Conv2d(1, 3, 3), head=nn.Linear(12, 3)
    ), draw_inputs(1, 6, 6)


def build_transformer_case():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 3)), draw_inputs(3, 4)


def build_recurrent_case():
    def forward_function(m, x):
        return m.head(m.lstm(x)[0][:, -1])

    return LambdaModule(
        forward_function, lstm=nn.LSTM(3, 4, batch_first=True), head=nn.Linear(4, 3)
    ), draw_inputs(4, 3)


def build_data_routing_case():
    def forward_function(m, x):
        out, is_routed = m.first(x).clone(), x[:, 0] > 0
        out[is_routed] = m.second(x[is_routed])
        return out

    x = draw_inputs(3)
    x[:, 0] = torch.tensor([1, -1, -1, 1, 1])
    return LambdaModule(forward_function, first=nn.Linear(3, 3), second=nn.Linear(3, 3)), x


def build_no_rule_case():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(18, 3))
    layers = nn.ConvTranspose2d(2, 2, 2), nn.PReLU(), nn.InstanceNorm2d(2, affine=True)
    return nn.Sequential(*layers, nn.Flatten(), normed), draw_inputs(2, 2, 2)


def build_output_hook_case():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 2))
    model[0].register_forward_hook(lambda module, inputs, output: output * 3)
    return model, draw_inputs(3)


EDGE_CASES = [
    build_residual_in_place_case,
    build_in_place_sequence_case,
    build_sequence_first_case,
    build_folded_frames_case,
    build_interleaved_samples_case,
    build_reused_layers_case,
    build_tied_embedding_case,
    build_padded_embedding_case,
    build_direct_weight_use_case,
    build_partly_frozen_case,
    build_contiguous_layout_case,
    build_transformer_case,
    build_recurrent_case,
    build_data_routing_case,
    build_no_rule_case,
    build_output_hook_case,
]
VISION = ["resnet", "mobilenet_v3", "convnext", "vit", "swin"]


def build_vision_model(name, classes=3):
    """Unchanged torchvision models for 32×32 images, in small configurations."""
    from torchvision import models
    from torchvision.models.convnext import CNBlockConfig
    from torchvision.models.resnet import BasicBlock

    if name == "resnet":
        return models.ResNet(BasicBlock, [1, 1, 1, 1], num_classes=classes)
    if name == "mobilenet_v3":
        return models.mobilenet_v3_small(num_classes=classes, width_mult=0.25)
    if name == "convnext":
        blocks = [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)]
        return models.ConvNeXt(blocks, 0.1, num_classes=classes)
    if name == "vit":
        return models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=classes)
    return models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [2, 2], num_classes=classes)
