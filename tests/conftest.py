import gc
import os
from pathlib import Path

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers have the cores between them
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

GOLDEN = Path(os.environ.get("RORQUAL_GOLDEN") or Path(__file__).resolve().parents[2] / "shared" / "golden")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "slow: runs only under `make test-all`")


def pytest_collection_finish():
    """Walking the imported libraries' objects again and again would take up to a fifth of the tests' time."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def reference_data(name):
    """Outputs of DeepSeek's reference code, which are not part of the repository."""
    if not (GOLDEN / name).exists():
        end = pytest.fail if os.environ.get("RORQUAL_REQUIRE_GOLDEN") else pytest.skip
        end(f"no reference data in {GOLDEN / name}; set RORQUAL_GOLDEN to its parent")
    return GOLDEN / name


@pytest.fixture(scope="session")
def reference():
    return reference_data


@pytest.fixture(scope="session")
def golden():
    return reference_data("deepseek-v4")


@pytest.fixture(scope="session")
def golden_v41():
    return reference_data("deepseek-v4.1")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.checkpoints import write_llama

    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    from tests.support.checkpoints import write_deepseek

    return write_deepseek(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    from tests.support.checkpoints import QUANTIZED, write_deepseek

    return write_deepseek(tmp_path_factory.mktemp("quantized"), **QUANTIZED)


@pytest.fixture(scope="session")
def v41(tmp_path_factory):
    from tests.support.checkpoints import V41, write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("v41"), V41)


@pytest.fixture(scope="session")
def quantized_v41(tmp_path_factory):
    from tests.support.checkpoints import QUANTIZED_V41, write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("quantized_v41"), QUANTIZED_V41)


@pytest.fixture(params=["llama", "deepseek", "v41"])
def family(request):
    """A float32 checkpoint of each family."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def drafted(tmp_path_factory):
    """Float32 checkpoints that have a drafter, and its method, by name."""
    from tests.support import checkpoints as c

    configs = {"v4-mtp": c.DEEPSEEK | c.MTP, "v4-dspark": c.DEEPSEEK | c.DSPARK_V4, "v41-dspark": c.V41 | c.DSPARK_V41}
    return {
        name: (c.write_checkpoint(tmp_path_factory.mktemp(name), config), name.partition("-")[2])
        for name, config in (configs | {"llama-ngram": c.LLAMA, "v41-ngram": c.V41}).items()
    }


@pytest.fixture
def kernels():
    """Lets a test launch kernels: on the GPU if there is one, or else in Triton's interpreter."""
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        from tests.support.interpreter import mend_interpreter

        mend_interpreter()
