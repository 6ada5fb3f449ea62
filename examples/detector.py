"""A small detector, with the usual threshold and suppression after its network.

Its weights are random. Running this file saves it as detector.pt.
"""

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert, nms

STRIDE, CLASSES = 16, 3


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(3, 16, STRIDE, STRIDE), nn.ReLU(), nn.Conv2d(16, 4 + CLASSES, 1)
        )

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        cells = self.network(image * 8 - 4)[0].flatten(1).t().sigmoid()
        boxes = box_convert(cells[:, :4] * image.shape[3], "cxcywh", "xyxy")
        scores, labels = cells[:, 4:].max(1)
        confident = scores > 0.7
        boxes, scores, labels = boxes[confident], scores[confident], labels[confident]
        kept = nms(boxes, scores, 0.5)
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.jit.script(Detector().eval()).save("detector.pt")
