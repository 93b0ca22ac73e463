"""The measurements, with a real model."""

import numpy as np
import pytest

import hvdtrain
from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.devices import Device
from hvdtrain.runs.clock import Clock
from hvdtrain.runs.options import TrainOptions
from hvdtrain.training.stopping import StopRequests
from hvdtrain.tuning.lab import EngineLab
from tests import jobs


def test_a_trial_trains_as_its_own_table_would(tiny_data, tmp_path):
    phases = [{"epoch": [0, 2], "lr": 0.05, "batch_size": 30, "image_size": 12}]
    first = jobs.small_table(ranks=1, phases=phases, weight_decay=0)
    tried = first | {"weight_decay": 0.1, "label_smoothing": 0.3}
    lab = EngineLab(TrainOptions(data_dir=tiny_data), Cluster(Device(False, 2)), StopRequests(Clock(), None), first)
    losses = [lab.trial(table).loss for table in (first, tried)]
    hvdtrain.train(tried, data_dir=tiny_data, log_dir=tmp_path, log_every=1, verbosity=0)
    expected = np.mean([record["loss"] for record in jobs.records(tmp_path, "train")[-3:]])
    assert losses[0] != losses[1] == pytest.approx(expected, abs=1e-6)
