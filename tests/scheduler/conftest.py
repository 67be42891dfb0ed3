from functools import partial

import pytest

from benchmarks.scheduler import DryEngine

MODELS = {
    "v4": ("v4-flash", {}),
    "v4.1": ("v4.1-flash", {}),
    "v4.1-replay": ("v4.1-flash", {"swa_bounded_replay": True}),
}


@pytest.fixture
def dry_engine(released):
    """Makes a scheduler with a released model's cache layout, and a cache of so many tokens or pages."""

    def make(model, tokens=0, pages=0, **options):
        name, own_options = MODELS[model]
        sized = partial(DryEngine, released / name, **own_options, **options)
        layout = sized(0).layout
        return sized((pages or tokens // layout.block_size) * layout.page_bytes)

    return make
