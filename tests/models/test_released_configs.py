"""Checks the dictionaries in `tests/support/released.py` against DeepSeek's own config.json files."""

import json

import pytest

from rorqual.models.config_file import read_architecture
from tests.support.released import RELEASED_CONFIGS

REAL_FILES = {
    "v4-flash": "deepseek-v4/real/config.json",
    "v4-pro": "deepseek-v4/real/config-pro.json",
    "v4.1-flash": "deepseek-v4.1/real/config.json",
}

pytestmark = [pytest.mark.external, pytest.mark.parametrize("model", RELEASED_CONFIGS)]


@pytest.fixture
def real_config(external_data, model):
    return json.loads((external_data / REAL_FILES[model]).read_text())


def assert_is_subset(ours, real):
    for key, value in ours.items():
        if key == "text_config":
            assert_is_subset(value, real[key])
        else:
            assert value == real[key], key


def test_every_value_is_the_released_one(model, real_config):
    assert_is_subset(RELEASED_CONFIGS[model], real_config)


def test_the_omitted_keys_change_nothing(model, real_config):
    ours = read_architecture(RELEASED_CONFIGS[model])
    real = read_architecture(real_config)
    assert ours == real
    assert ours.build_manifest({}, with_drafter=True) == real.build_manifest({}, with_drafter=True)
