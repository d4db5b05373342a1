import pytest

from ..support.targets import need_solver_for_any_gpu


@pytest.fixture(scope="package", autouse=True)
def _solver():
    need_solver_for_any_gpu()
