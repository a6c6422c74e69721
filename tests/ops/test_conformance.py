"""Every operator's generated code against its declaration, with each flag, choice and sample value."""

import pytest

from netdsl.operators.registry import Registry
from netdsl.testing import check_operator


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [operator.name for operator in Registry().operators()])
def test_the_code_agrees_with_the_declaration(name):
    check_operator(name)
