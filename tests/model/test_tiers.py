import shutil

import torch

from tests import tiny


def test_a_loaded_model_does_not_change_when_its_file_is_overwritten(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    model = tiny.ours(folder)
    shutil.copyfile(tiny_model("llama", 1) / "model.safetensors", folder / "model.safetensors")
    torch.testing.assert_close(model.network.state_dict(), tiny.ours(tiny_model()).network.state_dict(), atol=0, rtol=0)
    assert model.head.weight is model.network.model.embed_tokens.weight
