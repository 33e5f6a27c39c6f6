import ast
from collections import Counter

import pytest

from tests.e2e.commands import ROOT

PACKAGES = ("marl", "server/marl_server", "clients/python/marl_client", "clients/arena/marl_arena")


@pytest.mark.parametrize("package", PACKAGES)
def test_no_two_classes_in_a_package_share_a_name(package):
    sources = (path.read_text("utf-8") for path in (ROOT / package).rglob("*.py"))
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert names, "no classes were found"
    assert [name for name, count in names.items() if count > 1] == []
