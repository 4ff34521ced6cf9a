import pytest

from tests.train.runs import save_inputs


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return save_inputs(tmp_path_factory.mktemp("inputs"), dropout=0.0)


@pytest.fixture(scope="session")
def noisy_inputs(tmp_path_factory):
    return save_inputs(tmp_path_factory.mktemp("noisy"), dropout=0.1)
