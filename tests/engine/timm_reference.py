"""What timm and PyTorch compute from the numbers in one file: IN.npz OUT.npz. It runs in their environment."""

import functools
import sys

import numpy as np
import timm
import torch
from timm.data.mixup import mixup_target
from timm.loss import BinaryCrossEntropy
from timm.optim import Lamb, muon
from timm.optim._param_groups import param_groups_layer_decay
from torch.nn import functional

given = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}
logits, labels, several, weights = (given[name] for name in ("logits", "labels", "several", "weights"))
smoothed, unsmoothed = (mixup_target(labels.long(), 5, lam=0.3, smoothing=smoothing) for smoothing in (0.1, 0))
student, teacher = (functional.log_softmax(given[name] / 3, dim=1) for name in ("logits", "teachers"))
results = {
    "bce": BinaryCrossEntropy(smoothing=0.1)(logits, labels.long()),
    "bce_mixed": BinaryCrossEntropy(smoothing=0)(logits, smoothed),
    "bce_sum_threshold": BinaryCrossEntropy(smoothing=0, target_threshold=0.3, sum_classes=True)(logits, smoothed),
    "class_weights": functional.cross_entropy(logits, unsmoothed, weight=weights),
    "multi_label": functional.binary_cross_entropy_with_logits(logits, several.float(), pos_weight=weights),
    "distillation": 9 * functional.kl_div(student, teacher, reduction="batchmean", log_target=True),
}

tensors = {name[6:]: value.requires_grad_() for name, value in given.items() if name.startswith("start/")}
groups = [{"params": [tensor], "weight_decay": 0.05 if tensor.ndim > 1 else 0} for tensor in tensors.values()]
lamb = Lamb(groups, eps=1e-6, max_grad_norm=1)
for step, rate in enumerate(given["rates"].tolist()):
    for group, (name, tensor) in zip(lamb.param_groups, tensors.items(), strict=True):
        group["lr"] = rate
        tensor.grad = given[f"{step}/{name}"]
    lamb.step()
results |= {f"lamb/{name}": tensor for name, tensor in tensors.items()}

# timm orthogonalises in bf16, which alone would move the result by a hundredth.
muon.zeropower_via_newtonschulz = functools.partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
for name in (name for name in given if name.startswith("muon/")):
    is_hidden = given[name].ndim == 5 and "stem" not in name
    tensor, *gradients = (given[name].permute(0, 4, 3, 1, 2) if is_hidden else given[name]).contiguous().clone()
    decay = 0.05 if tensor.ndim > 1 else 0
    if is_hidden:
        optimizer = muon.Muon([tensor], weight_decay=decay, momentum=0.9, nesterov=True, ns_coefficients="original")
    else:
        optimizer = torch.optim.AdamW([tensor], weight_decay=decay)
    for gradient, rate in zip(gradients, given["rates"].tolist(), strict=True):
        optimizer.param_groups[0]["lr"] = rate
        tensor.grad = gradient
        optimizer.step()
    results[name] = tensor.permute(2, 3, 1, 0) if is_hidden else tensor

vit = timm.create_model("deit3_small_patch16_224", depth=2)
names = {id(tensor): name for name, tensor in vit.named_parameters()}
for group in param_groups_layer_decay(vit, 0.05, vit.no_weight_decay(), layer_decay=0.75):
    for tensor in group["params"]:
        results[f"group/{names[id(tensor)]}"] = torch.tensor([group["lr_scale"], group["weight_decay"]])

np.savez(sys.argv[2], **{name: value.detach().numpy() for name, value in results.items()})
