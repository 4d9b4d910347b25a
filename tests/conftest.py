import os
from pathlib import Path

import pytest

os.environ["KILN_VERIFY_IR"] = "1"
os.environ["KILN_CACHE_SIZE"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# JAX reads these once, whichever test starts it.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"


@pytest.fixture(scope="session")
def test_data():
    """The folder of published models and data, which are not part of the repository."""
    folder = os.environ.get("KILN_TEST_DATA")
    if not folder:
        pytest.skip("KILN_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture
def kiln(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder."""
    # Not at the top, since the variables above must be set first.
    from cli_support import command_in

    from tensorkiln import pipeline

    yield command_in(tmp_path, monkeypatch, capsys)
    pipeline.CUSTOM_OPS.clear()
