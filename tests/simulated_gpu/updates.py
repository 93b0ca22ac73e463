"""`python -m tests.simulated_gpu.updates`: compiles every optimizer's update, for XLA to dump."""

from hvdtrain.cluster.connect import connect
from hvdtrain.strategy.optimizers import OPTIMIZERS

if __name__ == "__main__":
    cluster = connect("gpu")

    from hvdtrain.training.gpu_check import made_up_batch, replica_without_data

    for optimizer in OPTIMIZERS:
        phases = [{"epoch": [0, 1], "lr": 0.1, "batch_size": 2, "image_size": 8}]
        table = {"model": "resnet8", "optimizer": optimizer, "clip_norm": 1, "phases": phases}
        replica = replica_without_data(table, cluster)
        replica.step.update(replica.learner.zero_sums(), made_up_batch(replica))
