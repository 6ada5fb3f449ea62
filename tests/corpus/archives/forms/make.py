"""Writes the files of this folder that have the running torch's version in their names.

Run it here with each of those versions. Beside each mobile file, NAME.npz holds an input, and the
result `y` that XNNPACK itself gave for it.
"""

import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return F.gelu(self.fc(x))


class Packed(nn.Module):
    """Every packed operator, with no two of its geometry's arguments alike."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, (2, 1), (1, 3), dilation=(1, 2), groups=2)
        self.up = nn.ConvTranspose2d(4, 4, 3, (3, 2), (1, 2), (2, 1), 2, False, (2, 1))
        self.line = nn.Conv1d(4, 3, 3, padding=1)
        self.fc = nn.Linear(3, 5)
        for weight in self.parameters():
            weight.data.normal_(0, 0.5)

    def forward(self, x):
        x = self.up(F.hardtanh(self.conv(x), -0.3, 0.4))
        x = F.relu(self.line(x.flatten(2)))
        return F.hardtanh(self.fc(x.transpose(1, 2)), -1.5, 1.0)


class PacksAsItRuns(nn.Module):
    """Its weights come from the input, so the calls that pack them stay in the code."""

    def forward(self, x):
        y = F.relu(F.conv2d(x, x[:, :, :3, :3], None, [1, 1], [1, 1]))
        return F.linear(y, x[0, 0])


def save_mobile(module, name, bundle=False):
    from torch.utils import bundled_inputs, mobile_optimizer

    x, scripted = torch.randn(1, 2, 4, 3), torch.jit.script(module.eval())
    if bundle:
        inputs = [(bundled_inputs.bundle_randn(*x.shape),)]
        bundled_inputs.augment_model_with_bundled_inputs(scripted, inputs)
    optimized = mobile_optimizer.optimize_for_mobile(scripted)
    (optimized._save_for_lite_interpreter if name.endswith(".ptl") else optimized.save)(name)
    np.savez(name.split(".")[0], x=x.numpy(), y=optimized(x).detach().numpy())


def hide_install_folder(path):
    """The debug records name it. They hold lengths, so what replaces it is as long."""
    folder = str(Path(torch.__file__).parents[1]).encode()
    with zipfile.ZipFile(path) as old:
        members = [(info, old.read(info)) for info in old.infolist()]
    with zipfile.ZipFile(path, "w") as new:
        for info, data in members:
            new.writestr(info, data.replace(folder, b"_" * len(folder)))


torch.manual_seed(0)
version = torch.__version__.split("+")[0].replace(".", "_")
if version == "1_2_0":
    torch.jit.trace(nn.Linear(4, 3), torch.zeros(2, 4)).save(f"small_torch_{version}.pt")
elif version in ("1_4_0", "1_5_1", "1_8_1", "1_9_1", "1_12_1"):
    torch.jit.script(Small().eval()).save(f"small_torch_{version}.pt")
if version in ("1_6_0", "1_12_1"):
    save_mobile(Packed(), f"bundled_torch_{version}.ptl", bundle=True)
if version in ("1_8_1", "1_12_1"):
    save_mobile(Packed(), f"packed_torch_{version}.pt")
    save_mobile(PacksAsItRuns(), f"packing_torch_{version}.pt")
for written in Path().glob(f"*_torch_{version}.pt*"):
    hide_install_folder(written)
