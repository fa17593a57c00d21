import dataclasses
import json

import pytest

from vpet_fast import VPetError, config


def test_options_outrank_the_file_which_outranks_the_preset(tmp_path):
    file = tmp_path / "my.toml"
    file.write_bytes(
        b'\xef\xbb\xbfpreset = "released"\r\nimage-size = 98\r\nseed = 4\r\n[teachers]\r\nlr = 1\r\n'
    )
    settings = config.resolve(file, seed=5, peft="lora, bitfit", method=None)
    released = config.PRESETS["released"]
    teachers = dataclasses.replace(released.teachers, lr=(1.0,))
    assert settings == dataclasses.replace(
        released, image_size=98, seed=5, peft=("lora", "bitfit"), teachers=teachers
    )
    assert config.resolve(file, preset="paper").ensemble == "mean-labels"


@pytest.mark.parametrize("name", config.PRESETS)
def test_settings_come_back_from_json(name):
    stored = json.loads(json.dumps(dataclasses.asdict(config.PRESETS[name])))
    assert config.resolve(**stored) == config.PRESETS[name]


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
        ("seed = ", "line 1|end of document"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "my.toml").write_text(text)
    with pytest.raises(VPetError, match=rf"my\.toml: .*({cause})"):
        config.resolve(tmp_path / "my.toml")
