"""Run by a Python that has timm: `ARGS.yaml RANKS STEPS_AN_EPOCH` prints the rates, the decay and the preprocessing."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import timm
import timm.optim
import timm.scheduler
import yaml

DEFAULTS = {"model": "resnet50", "opt": "sgd", "momentum": 0.9, "weight_decay": 2e-5, "sched": "cosine", "epochs": 300}

values = DEFAULTS | yaml.safe_load(Path(sys.argv[1]).read_text())
ranks, steps = map(int, sys.argv[2:])
ratio = values.get("batch_size", 128) * values.get("grad_accum_steps", 1) * ranks / 256
args = SimpleNamespace(**values | {"lr": values.get("lr") or 0.1 * ratio ** (1 if values["opt"] == "sgd" else 0.5)})
model = timm.create_model(args.model)
optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(args))
settings = timm.scheduler.scheduler_kwargs(args)
scheduler, epochs = timm.scheduler.create_scheduler_v2(optimizer, **settings, updates_per_epoch=steps)
rates = []
for epoch in range(epochs):
    for step in range(epoch * steps, (epoch + 1) * steps):
        rates.append(max(group["lr"] for group in optimizer.param_groups))
        scheduler.step_update(step + 1)
    scheduler.step(epoch + 1)
groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
tensors = {
    name: [groups[id(it)]["weight_decay"], groups[id(it)].get("lr_scale", 1)] for name, it in model.named_parameters()
}
print(json.dumps({"rates": rates, "tensors": tensors, "data": timm.data.resolve_data_config(values, model=model)}))
