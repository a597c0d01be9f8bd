import os
import subprocess
import warnings

import hypothesis
import pytest

from tests.support import forks
from tfx_convoy.system.linux import enter_private_network

# Only loopback exists from here on, for these tests and every process that they start.
if "PYTEST_XDIST_WORKER" not in os.environ:
    try:
        enter_private_network()
    except OSError as error:
        warnings.warn(f"the tests run without a private network: {error}", stacklevel=1)
    fork_servers = forks.share_servers()
subprocess.Popen = forks.Popen
os.environ.pop("MLFLOW_TRACKING_URI", None)

os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NO_GCE_CHECK": "true",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_INDEX": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TF_CPP_MIN_LOG_LEVEL": "0",  # or importing JAX would raise it for every later process
}

pytest_plugins = ["tests.support.installs", "tests.support.servers"]
pytest.register_assert_rewrite("tests.launchers.contract", "tests.serving.platforms.contract")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_itemcollected(item):
    """An inherited test cannot be marked for one subclass alone, so the subclass names it."""
    if item.name in getattr(item.cls, "soaks", ()):
        item.add_marker("soak")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from tests.support.data import write_table

    return write_table(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def undisturbed(data, tmp_path_factory):
    """The run that every disturbed run must equal. It imports TensorFlow itself."""
    from tests.support.runs import Run

    run = Run(tmp_path_factory.mktemp("undisturbed"), data)
    run.train(fresh=True)
    return run
