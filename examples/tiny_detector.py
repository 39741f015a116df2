"""A detector of six convolutions: a heat map of object centres for each class, and a box from each cell."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, max_pool2d
from torchvision.ops import generalized_box_iou_loss

STRIDE = 8
WIDTH = 32
DETECTIONS_PER_IMAGE = 20


def block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.Module:
    padding = (dilation * (kernel - 1) + 1 - stride) // 2
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class TinyDetector(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(block(3, 16, kernel=4, stride=4), block(16, WIDTH, kernel=4, stride=2))
        # Dilation lets a cell see the edges of the largest shapes.
        self.context = nn.ModuleList(block(WIDTH, WIDTH, dilation=dilation) for dilation in (1, 2, 4))
        self.head = nn.Conv2d(WIDTH, classes + 4, 3, padding=1)
        nn.init.constant_(self.head.bias[:classes], -4)  # nearly every cell is background

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        """The `boxes`, `scores` and `labels` of each image: the highest peaks of its heat maps."""
        logits, boxes, _ = self.cells(images)
        heat = logits.sigmoid()
        peaks = heat * (heat == max_pool2d(heat, 3, stride=1, padding=1))
        scores, places = peaks.flatten(1).topk(DETECTIONS_PER_IMAGE)
        labels, cells = places // boxes.shape[1], places % boxes.shape[1]
        return [{"boxes": boxes[i, cells[i]], "scores": scores[i], "labels": labels[i]} for i in range(len(images))]

    def loss(self, images: Tensor, targets: list[dict[str, Tensor]]) -> Tensor:
        logits, boxes, centres = self.cells(images)
        truths, labels = (torch.cat([target[key] for target in targets]) for key in ("boxes", "labels"))
        image = torch.cat([torch.full_like(target["labels"], i) for i, target in enumerate(targets)])

        # Each object is a bump `[objects, cells]` of height 1 around its centre.
        middle, size = (truths[:, None, :2] + truths[:, None, 2:]) / 2, truths[:, None, 2:] - truths[:, None, :2]
        distance = ((centres - middle) / (0.08 * size + 2)).square().sum(-1)
        bumps = ((distance.amin(1, keepdim=True) - distance) / 2).exp()

        logits = logits.flatten(2).flatten(0, 1)
        heat = torch.zeros_like(logits).index_add(0, image * len(logits) // len(images) + labels, bumps).clamp(max=1)
        heat_loss = binary_cross_entropy_with_logits(logits, heat, reduction="sum")

        owner, cell = (bumps > 0.2).nonzero(as_tuple=True)
        weights = (bumps / bumps.sum(1, keepdim=True))[owner, cell]
        box_loss = weights @ generalized_box_iou_loss(boxes[image[owner], cell], truths[owner])
        return (0.2 * heat_loss + 3 * box_loss) / len(truths)

    def cells(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Class logits `[B, classes, H, W]`, and each cell's box `[B, H * W, 4]` and centre `[H * W, 2]`."""
        features = self.stem(images.contiguous(memory_format=torch.channels_last))
        for layer in self.context:
            features = features + layer(features)
        outputs = self.head(features)
        rows, columns = (torch.arange(side, device=images.device) for side in outputs.shape[2:])
        centres = (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * STRIDE
        reach = 2 * STRIDE * outputs[:, -4:].flatten(2).mT.exp()
        return outputs[:, :-4], torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1), centres
