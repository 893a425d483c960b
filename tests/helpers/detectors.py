"""A small detector of colored grid cells, in each output layout, and its images."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

CELL_SIZE = 8
GRID_SIZE = 6
IMAGE_SIZE = CELL_SIZE * GRID_SIZE


class CellDetector(nn.Module):
    """Detects the cells in which one color channel is bright. The hidden units are redundant, so they can be pruned."""

    def __init__(self, layout="v8", logit_shift=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layout = layout
        self.stem = nn.Conv2d(3, 12, CELL_SIZE, CELL_SIZE, bias=False)
        self.box_head, self.class_head = nn.Conv2d(12, 4, 1), nn.Conv2d(12, 3, 1)
        colors = torch.eye(3).repeat(4, 1)
        self.stem.weight.data = (colors[:, :, None, None] + 0.01 * torch.randn_like(self.stem.weight)) / CELL_SIZE**2
        self.class_head.weight.data = 3 * colors.T[:, :, None, None].contiguous()
        self.class_head.bias.data.fill_(logit_shift - 7)
        self.box_head.weight.data *= 0.01
        self.box_head.bias.data.zero_()
        centers = CELL_SIZE * (torch.cartesian_prod(*2 * [torch.arange(GRID_SIZE)]).flip(1) + 0.5)
        self.register_buffer("anchors", torch.cat([centers, torch.full_like(centers, CELL_SIZE)], 1))
        self.eval()

    def forward(self, images):
        features = self.stem(images).relu()
        boxes = self.anchors + self.box_head(features).flatten(2).transpose(1, 2)
        logits = self.class_head(features).flatten(2).transpose(1, 2)
        scores = logits.sigmoid()
        corners = torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], 2)
        if self.layout == "v8":
            return torch.cat([boxes, scores], 2).transpose(1, 2)
        if self.layout == "pose":
            return torch.cat([boxes, scores, 2 * corners], 2).transpose(1, 2)
        if self.layout == "v5":
            return torch.cat([boxes, scores.amax(2, keepdim=True), logits.softmax(2)], 2)
        if self.layout == "normalized":
            return torch.cat([boxes / IMAGE_SIZE, scores], 2)
        if self.layout == "sigmoid_queries":
            return {"logits": logits, "pred_boxes": boxes / IMAGE_SIZE}
        if self.layout == "softmax_queries":
            return {"logits": nn.functional.pad(logits, (0, 1)), "pred_boxes": boxes / IMAGE_SIZE}
        if self.layout == "custom":
            return {"first": logits, "second": corners}
        candidates = torch.cat([corners, scores], 2)
        best_scores, classes = candidates[..., 4:].max(2, keepdim=True)
        rows = torch.cat([candidates[..., :4], best_scores, classes.float()], 2)
        return rows.gather(1, best_scores.topk(20, dim=1).indices.expand(-1, -1, 6))


def decode_custom_outputs(outputs):
    """The `postprocess` function of the "custom" layout."""
    logits = outputs["first"]
    return outputs[1], 1 / (1 + np.exp(-logits.max(axis=1))), logits.argmax(axis=1)


def convert_image(image):
    return np.asarray(image, np.float32).transpose(2, 0, 1) / 255


def draw_cell_images(image_count, seed=0, directory=None):
    """Return images with three colored cells each. With `directory`, also write them there with YOLO label files."""
    rng = np.random.default_rng(seed)
    images = rng.integers(20, size=(image_count, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    for index, image in enumerate(images):
        lines = []
        for cell in rng.choice(GRID_SIZE**2, 3, replace=False):
            top, left = CELL_SIZE * np.array(divmod(cell, GRID_SIZE))
            color = rng.integers(3)
            image[top : top + CELL_SIZE, left : left + CELL_SIZE, color] = rng.integers(170, 256)
            box = np.array([left + CELL_SIZE / 2, top + CELL_SIZE / 2, CELL_SIZE, CELL_SIZE]) / IMAGE_SIZE
            lines.append(" ".join(map(str, [color, *box])))
        if directory:
            for name in ("images", "labels"):
                Path(directory, name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"{directory}/images/{index}.png")
            Path(f"{directory}/labels/{index}.txt").write_text("\n".join(lines))
    return np.stack([convert_image(image) for image in images])
