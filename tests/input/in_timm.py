"""Runs in PyTorch's environment, for test_against_timm.py: `python in_timm.py PICTURE.npy OUT.npz`."""

import random
import sys

import numpy as np
import torch
from PIL import Image
from timm.data import auto_augment, transforms_factory
from timm.data.distributed_sampler import RepeatAugSampler
from timm.data.random_erasing import RandomErasing
from torchvision import transforms

random.seed(0)
np.random.seed(0)
torch.manual_seed(0)
torch.set_num_threads(1)
picture = Image.fromarray(np.load(sys.argv[1]))
found = {}


def samples(transform, image=picture):
    return np.stack([transform(image) for _ in range(4000)])


def randaugment(text, interpolation):
    stages = transforms_factory.transforms_imagenet_train(auto_augment=text, interpolation=interpolation, separate=True)
    return stages[1].transforms[0]


found["randaugment"] = samples(randaugment("rand-m7-mstd0.5-inc1", "bilinear"))
found["randaugment, bicubic"] = samples(randaugment("rand-m7-mstd0.5-inc1", "bicubic"))

# DeiT III's three, from timm's parts.
three = transforms.RandomChoice(
    [
        transforms.Grayscale(3),
        lambda image: auto_augment.solarize(image, 128),
        lambda image: auto_augment.gaussian_blur_rand(image, 1),
    ]
)
found["three_augment"] = samples(three)
found["three_augment with jitter"] = samples(transforms.Compose([three, transforms.ColorJitter(0.3, 0.3, 0.3)]))

erase = RandomErasing(0.5, mode="pixel", device="cpu")
found["erasing"] = samples(lambda _: erase(torch.full((3, picture.height, picture.width), torch.nan)).permute(1, 2, 0))

found["repeats"] = [list(RepeatAugSampler(range(1024), num_replicas=8, rank=rank, shuffle=False)) for rank in range(8)]
sizes = np.array([700, 250, 40, 10])
weighted = torch.utils.data.WeightedRandomSampler((1 / sizes).repeat(sizes), 1000)
found["balanced"] = [list(weighted) for _ in range(200)]

for sign in (1, -1):
    auto_augment._randomly_negate = lambda value, sign=sign: sign * value
    for magnitude in (0, 2, 6, 7, 10):
        operations = randaugment(f"rand-m{magnitude}-p1-inc1", "bilinear").ops
        found[f"operations at {sign * magnitude}"] = np.stack([operation(picture) for operation in operations])

np.savez(sys.argv[2], **found)
