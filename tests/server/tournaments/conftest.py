import pytest

from tests.server.tournaments.field import Field


@pytest.fixture
def field(stage, tmp_path):
    field = Field(stage, tmp_path)
    yield field
    field.close()
