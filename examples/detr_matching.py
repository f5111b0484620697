"""DETR's matching of predictions to objects for a whole batch, with no loop over images and no copy to the host."""

import torch
import torch.nn.functional as F

from g2n2_ext import linear_assignment

IMAGES, QUERIES, MAX_OBJECTS, CLASSES = 8, 100, 12, 20

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.device(device):
    logits = torch.randn(IMAGES, QUERIES, CLASSES + 1, requires_grad=True)  # the last class is "no object"
    boxes = torch.rand(IMAGES, QUERIES, 4, requires_grad=True)
    # Targets are padded to MAX_OBJECTS. An image may have none.
    num_objects = torch.randint(MAX_OBJECTS + 1, (IMAGES,))
    true_classes, true_boxes = torch.randint(CLASSES, (IMAGES, MAX_OBJECTS)), torch.rand(IMAGES, MAX_OBJECTS, 4)

with torch.no_grad():
    likelihood = logits.softmax(2).gather(2, true_classes[:, None].expand(-1, QUERIES, -1))
    cost = 5 * torch.cdist(boxes, true_boxes, p=1) - likelihood  # [images, queries, objects]
    match = linear_assignment(cost, num_cols=num_objects)

matched, objects = match.columns >= 0, match.columns.clamp(min=0)  # [images, queries]
classes = torch.where(matched, true_classes.gather(1, objects), CLASSES)
box_errors = (boxes - true_boxes.take_along_dim(objects[..., None], 1)).abs().sum(2)
loss = F.cross_entropy(logits.mT, classes) + 5 * (box_errors * matched).sum() / num_objects.sum().clamp(min=1)
loss.backward()
print(f"matched {matched.sum(1).tolist()} queries to {num_objects.tolist()} objects; loss {loss.item():.3f}")
