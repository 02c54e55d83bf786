import pytest

from torchtune_neuron.native import library


@pytest.fixture
def compiler(monkeypatch):
    """Returns a function that makes the kernels be built with another command."""

    def use(command):
        monkeypatch.setenv("CXX", command)
        library._library.cache_clear()

    yield use
    library._library.cache_clear()


@pytest.fixture(params=[8, 4, 16], ids=["avx2", "neon", "avx512"])
def each_vector_width(request, compiler):
    """The compiler splits a vector that is wider than the CPU's, so every width runs on any machine."""
    compiler(f"c++ -DLANES={request.param}")
    if not library.is_available():
        pytest.skip("needs a C++ compiler, and torch 2.10 or later")
