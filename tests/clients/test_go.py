import pytest

from tests.clients.programs import ROOT, check_all_outcomes, require_tool, run_tool

pytestmark = pytest.mark.slow


@pytest.fixture
def program(tmp_path):
    require_tool("go")
    run_tool("go", "build", "-buildvcs=false", "-o", tmp_path / "settle", ".", cwd=ROOT / "examples/go")
    return [tmp_path / "settle"]


async def test_the_go_example_handles_every_outcome(program, cluster):
    await check_all_outcomes(program, cluster)
