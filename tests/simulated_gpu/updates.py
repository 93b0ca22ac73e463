"""`python -m tests.simulated_gpu.updates`: compiles every optimizer's update, for XLA to dump."""

from typing import get_args

from hvdtrain.cluster.connect import connect
from hvdtrain.strategy.table import Table

OPTIMIZERS = get_args(Table.model_fields["optimizer"].annotation)

if __name__ == "__main__":
    cluster = connect("gpu")

    import tensorflow as tf

    from hvdtrain.engine.gradients import Sums
    from hvdtrain.training.gpu_check import engine_without_data, made_up_batch

    for optimizer in OPTIMIZERS:
        phases = [{"epoch": [0, 1], "lr": 0.1, "batch_size": 2, "image_size": 8}]
        table = {"model": "resnet8", "optimizer": optimizer, "clip_norm": 1, "phases": phases}
        engine = engine_without_data(table, cluster)
        sums = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape), Sums.spec(engine.network.parts))
        engine.step.update(sums, made_up_batch(engine).rates)
