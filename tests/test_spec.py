import dataclasses
import json

import pytest

from vpet_fast import VPetError, recipes


def test_options_outrank_the_file_which_outranks_the_preset(tmp_path):
    file = tmp_path / "my.toml"
    file.write_bytes(
        b'\xef\xbb\xbfpreset = "released"\r\nimage-size = 98\r\nseed = 4\r\n[teachers]\r\nlr = 1\r\n'
    )
    settings = recipes.resolve(file, seed=5, peft="lora, bitfit", method=None)
    released = recipes.PRESETS["released"]
    teachers = dataclasses.replace(released.teachers, lr=(1.0,))
    assert settings == dataclasses.replace(
        released, image_size=98, seed=5, peft=("lora", "bitfit"), teachers=teachers
    )
    assert recipes.resolve(file, preset="paper").ensemble == "mean-labels"


@pytest.mark.parametrize("name", recipes.PRESETS)
def test_settings_come_back_from_json(name):
    stored = json.loads(json.dumps(dataclasses.asdict(recipes.PRESETS[name])))
    assert recipes.resolve(**stored) == recipes.PRESETS[name]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sed = 1", "did you mean 'seed'"),
        ("seed = true", "seed must be of type int"),
        ("teachers = 3", "table"),
        ("[teachers]\ndrop_path = []", "at least one"),
        ("[teachers]\nlr = [nan]", "positive"),
        ("[students]\naugment = 'week'", "did you mean 'weak'"),
        ("backbones = ['clip', 'clip']", "each once"),
        ("[teachers]\nbatch = 1e9", "batch must be from 1 to 8,192"),
        ("[students]\nepochs = 1_000_000_000_000", "epochs must be from 1 to 100,000"),
        ("[ssl]\nbudget = 1e308", "budget must be from 0 to 1,000,000"),
        ("rank_power = 100_000_000_000", "rank_power must be from 1 to 16"),
        pytest.param(f"[ssl]\nbudget = {10**400}", "budget must be of type float", id="huge"),
        pytest.param(f"[ssl]\nlr = {[*range(1, 201)]}\nrank = {[*range(1, 201)]}", "not 40,000", id="grid"),
        pytest.param("#" * 2**21, "1,048,576 bytes", id="long"),
        pytest.param("seed = " + "[" * 50_000, "recursion|nested", id="deep"),
        ("seed = ", "line 1|end of document"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "my.toml").write_text(text)
    with pytest.raises(VPetError, match=rf"my\.toml: .*({cause})"):
        recipes.resolve(tmp_path / "my.toml")
