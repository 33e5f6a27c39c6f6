import pytest
import torch

from marl.learners import ALGORITHMS


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Small networks are slower on several threads, most of all beside other tests."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=list(ALGORITHMS))
def algorithm(request):
    return request.param
