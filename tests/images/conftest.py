import pytest

from tests.support.vision_models import write_vision_model


@pytest.fixture(scope="session")
def vision_of(tmp_path_factory):
    """Returns a function that writes a family's tiny model, once. Tests must not change it."""
    made = {}

    def get(family="idefics3"):
        if family not in made:
            made[family] = write_vision_model(tmp_path_factory.mktemp(family), family)
        return made[family]

    return get
