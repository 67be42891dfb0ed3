"""Fixtures that run the scheduler alone, with the cache layouts of the released models."""

import pytest

from benchmarks.dry_engine import DryEngine

# Each model is a folder of the `released` fixture, and the engine options to use with it.
MODELS = {
    "v4": ("v4-flash", {}),
    "v4.1": ("v4.1-flash", {}),
    "v4.1-replay": ("v4.1-flash", {"swa_bounded_replay": True}),
}


@pytest.fixture(scope="session")
def layouts(released):
    """Maps the name of each model to its cache layout."""
    return {model: DryEngine(released / folder, 0, **options).layout for model, (folder, options) in MODELS.items()}


@pytest.fixture
def dry_engine(released, layouts):
    """A function that creates a `DryEngine` for a model, with a cache of either `num_tokens` or `num_pages`."""

    def create(model, num_tokens=0, num_pages=0, **options):
        folder, model_options = MODELS[model]
        layout = layouts[model]
        num_pages = num_pages or num_tokens // layout.block_size
        return DryEngine(released / folder, num_pages * layout.page_bytes, **model_options, **options)

    return create
