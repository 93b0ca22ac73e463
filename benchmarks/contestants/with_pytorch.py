"""PyTorch with Pillow: with_pytorch.py input|fp32|bf16 FOLDER SIZE BATCH [MODEL]. Under torchrun it uses DDP.

The crop does what torchvision's RandomResizedCrop does.
"""

import math
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pytorch_models import model_and_optimizer
from torch import nn

part = sys.argv[1]
folder = Path(sys.argv[2])
size = int(sys.argv[3])
batch_size = int(sys.argv[4])


class Photos(torch.utils.data.Dataset):
    """Batches stay uint8 until they reach the model, which is faster than ToTensor and Normalize."""

    files = sorted(folder.glob("*.jpg"))

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        image = Image.open(self.files[index % len(self.files)]).convert("RGB")
        for _ in range(10):
            area = random.uniform(0.08, 1) * image.width * image.height
            aspect = (4 / 3) ** random.uniform(-1, 1)
            width = round(math.sqrt(area * aspect))
            height = round(math.sqrt(area / aspect))
            if width <= image.width and height <= image.height:
                left = random.randint(0, image.width - width)
                top = random.randint(0, image.height - height)
                image = image.crop((left, top, left + width, top + height))
                break
        image = image.resize((size, size), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image)), index % 250


# On one core, a worker process would only add copying.
loader = torch.utils.data.DataLoader(Photos(), batch_size, shuffle=True, num_workers=0 if part == "input" else 1)
if part == "input":
    for step, _ in enumerate(loader):
        print(f"steps@{step}")

model, optimizer = model_and_optimizer(sys.argv[5] if sys.argv[5:] else "resnet50", size, "cpu")
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
for step, (images, labels) in enumerate(loader):
    with torch.autocast("cpu", torch.bfloat16, enabled=part == "bf16"):
        loss = nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2).float().sub_(115).div_(70)), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if os.environ.get("RANK", "0") == "0":
        print(f"steps@{step}")
