import pytest

import hvdtrain
from tests.jobs import small_table, write_table


@pytest.fixture(scope="package")
def trained(tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table = write_table(folder, small_table(model="resnet8", embedding=3, blur_pool=True, bn_momentum=0.5, ema=0.5))
    flags = {"display_every": 1, "export_checkpoints": True, "save_checkpoints_steps": 0, "profile_batches": (2, 3)}
    hvdtrain.train(table, data_dir=tiny_data, log_dir=folder / "<b>run", **flags)
    return folder / "<b>run"
