"""Pieces of slices give the gradients of the whole slices."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.jobs import small_table
from tests.models.tiny import TINY
from tests.replicas import replica_for

RANDOM = {"mixup": 0.8, "cutmix": 1, "dropout": 0.3, "drop_path": 0.3, "patch_dropout": 0.5, "randaugment": {}}


def table(model, batch_size, **phase):
    phases = [{"epoch": [0, 1], "lr": 0.1, "batch_size": batch_size, "image_size": 16, **phase}]
    return small_table(ranks=3, phases=phases, model=model, model_options=TINY.get(model, {}))


def gradients(replica, running):
    total = 0
    for rank in range(running):
        own = replace(replica, cluster=replace(replica.cluster, rank=rank, size=running))
        with closing(own.batches(range(1))) as batches:
            (gradient,) = own.step.local_sums(next(batches), own.share(own.job.plan.phases[0])).gradients
        total += gradient.numpy()
    return total


def test_a_vit_gets_the_same_gradient_on_any_number_of_ranks(tiny_data):
    replica = replica_for(table("vit_ti16", 11, **RANDOM), tiny_data)
    whole = gradients(replica, 1)
    for running in (2, 5):
        assert replace(replica, cluster=replace(replica.cluster, size=running)).cuts_slices
        np.testing.assert_allclose(gradients(replica, running), whole, atol=1e-5 * np.abs(whole).max())


@pytest.mark.parametrize(("whole_slices", "sizes"), [(False, (16, 8)), (True, (16, 16))])
def test_batch_norm_keeps_its_slices_on_request(tiny_data, whole_slices, sizes):
    replica = replica_for(table("resnet8", 16), tiny_data, as_ranks=2, whole_slices=whole_slices)
    assert replica.share(replica.job.plan.phases[0]).micro_batch_sizes == sizes
