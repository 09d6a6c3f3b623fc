"""The TypeScript client, packed and installed as a user would."""

import asyncio
import json
import os
import re
import shutil
import subprocess

import pytest

from surefill.derive import ONE
from tests.clients.programs import ROOT, check_all_outcomes, require_tool, run_tool

CLIENT = ROOT / "clients/typescript"
ROUTES = "/execute|/v1/(calls|actions|settlements|lookup|events)"
PACKAGES = ("typescript@5.9.3", "@types/node@20", "viem@2.58.14")
TSC = ("node_modules/.bin/tsc", "--strict", "--module", "nodenext", "--target", "es2022", "--skipLibCheck")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    require_tool("npm")
    source, project = tmp_path_factory.mktemp("source") / "client", tmp_path_factory.mktemp("project")
    shutil.copytree(CLIENT, source, ignore=shutil.ignore_patterns("node_modules", "dist", "schema.ts"))
    tarball = run_tool("npm", "pack", "--silent", cwd=source).split()[-1]
    (project / "package.json").write_text("{}")
    run_tool("npm", "install", "--prefer-offline", "--no-audit", source / tarball, *PACKAGES, cwd=project)
    shutil.copy(ROOT / "examples/typescript/settle.mts", project)
    shutil.copy(ROOT / "tests/clients/signing.mts", project)
    run_tool(*TSC, "settle.mts", "signing.mts", cwd=project)
    return project


def filter_document(document):
    """Return `document` with only the routes that the client calls and the schemas that they reference."""
    paths = {path: item for path, item in document["paths"].items() if re.match(ROUTES, path)}
    schemas, unvisited = {}, [paths]
    while unvisited:
        for name in set(re.findall(r"#/components/schemas/(\w+)", json.dumps(unvisited.pop()))) - set(
            schemas
        ):
            schemas[name] = document["components"]["schemas"][name]
            unvisited.append(schemas[name])
    return document | {"paths": paths, "components": document["components"] | {"schemas": schemas}}


async def test_client_types_match_the_served_openapi_document(executor):
    served, file = filter_document(await executor.get("/openapi.json")), CLIENT / "openapi.json"
    if os.environ.get("UPDATE_OPENAPI"):
        file.write_text(json.dumps(served, indent=1, sort_keys=True) + "\n")
    assert json.loads(file.read_text()) == served, "run this test with UPDATE_OPENAPI=1, and commit the file"


@pytest.mark.slow
async def test_the_typescript_example_handles_every_outcome(project, cluster):
    await check_all_outcomes(["node", project / "settle.mjs"], cluster)


@pytest.mark.slow
def test_an_unhandled_outcome_does_not_compile(project):
    source = (project / "settle.mts").read_text()
    (project / "forgetful.mts").write_text(source.replace('case "unknown":', ""))
    result = subprocess.run([*TSC, "--noEmit", "forgetful.mts"], cwd=project, capture_output=True, text=True)
    assert "lacks ending return statement" in result.stdout


@pytest.mark.slow
async def test_orders_signed_in_typescript_settle(project, cluster, net):
    executor, (buyer, seller) = await cluster.add_executor(calls=True), net.traders[:2]
    traders = [{"key": item.key, "subaccountId": item.subaccount_id} for item in (buyer, seller)]
    arguments = {"url": executor.url, "chainId": net.chain_id, "matching": net.matching, "traders": traders}
    arguments |= {"module": net.trade_module, "asset": net.asset}
    await asyncio.to_thread(run_tool, "node", "signing.mjs", json.dumps(arguments), cwd=project)
    assert net.filled(buyer.address, 7) == net.filled(seller.address, 7) == ONE
