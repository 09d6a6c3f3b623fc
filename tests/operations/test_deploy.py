"""No Docker engine is needed: the services are run with the settings that Compose would give them."""

import asyncio
import re
import sys
import tomllib

import pytest
import yaml
from dotenv import dotenv_values

from surefill_executor.settings import ExecutorSettings
from surefill_matcher.settings import MatcherSettings
from tests.operations.support import DEPLOY, ROOT, scrape_metrics
from tests.support.service import OPERATOR_TOKEN
from tests.support.trades import Trade

COMPOSE = (DEPLOY / "compose.yaml").read_text()
SERVICES = yaml.safe_load(COMPOSE)["services"]
EXAMPLE = dotenv_values(DEPLOY / "env.example")
VARIABLE = re.compile(r"\$\{(\w+):([?-])\}")


def test_every_compose_setting_exists_and_no_secret_has_a_default():
    executor, matcher = (
        {name.upper() for name in kind.model_fields} for kind in (ExecutorSettings, MatcherSettings)
    )
    assert SERVICES["executor"]["environment"].keys() <= executor
    assert SERVICES["matcher"]["environment"].keys() <= matcher
    assert EXAMPLE.keys() - executor == {"POSTGRES_PASSWORD"}
    assert {name for name, operator in VARIABLE.findall(COMPOSE) if operator == "?"} <= EXAMPLE.keys()
    assert COMPOSE.count("${") == len(VARIABLE.findall(COMPOSE)) and not any(EXAMPLE.values())


def test_ports_open_on_loopback_and_are_the_ones_that_prometheus_scrapes():
    assert all(port.startswith("127.0.0.1:") for s in SERVICES.values() for port in s.get("ports", ()))
    for job in yaml.safe_load((DEPLOY / "prometheus.yml").read_text())["scrape_configs"]:
        name = job["job_name"].removeprefix("surefill-")
        assert job["static_configs"] == [{"targets": [f"{name}:{SERVICES[name]['environment']['PORT']}"]}]


def test_the_image_runs_as_non_root_and_includes_every_package():
    assert re.findall(r"^USER (.+)", (DEPLOY / "Dockerfile").read_text(), re.M) == ["10001"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    required = [
        *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
        project["project"]["readme"],
    ]
    assert {f"!{name.partition('/')[0]}" for name in required} <= set(
        (ROOT / ".dockerignore").read_text().splitlines()
    )


@pytest.mark.stores("postgres")
async def test_both_services_run_on_the_example_settings_and_one_database(cluster, net, store_url):
    example_settings = EXAMPLE | {
        "RPC_URL": net.rpc_url,
        "CHAIN_ID": str(net.chain_id),
        "MATCHING_ADDRESS": net.matching,
        "TRADE_MODULE_ADDRESS": net.trade_module,
        "PRIVATE_KEY": net.executor_keys[0],
        "API_TOKEN": "an-api-token",
        "OPERATOR_TOKENS": f"ada:{OPERATOR_TOKEN}",
    }

    def build_settings(name):
        """Return the service's Compose settings, except container addresses and paths."""
        compose_settings = {
            setting: VARIABLE.sub(lambda found: example_settings.get(found[1], ""), str(value))
            for setting, value in SERVICES[name]["environment"].items()
            if setting not in ("HOST", "PORT", "EXECUTOR_URL", "MARKETS_FILE")
        }
        return (
            (example_settings if "env_file" in SERVICES[name] else {})
            | compose_settings
            | {"DATABASE_URL": store_url}
        )

    executor = await cluster.add_executor(**build_settings("executor"))
    matcher = await cluster.add_matcher(executor.url, **build_settings("matcher"))
    assert (await executor.execute(Trade.create_signed(net).body))["accepted"]
    assert (await scrape_metrics(matcher))["surefill_matcher_alerts"] == 0
    for service in (executor, matcher):
        _, _, *check = SERVICES[service.command]["healthcheck"]["test"]
        port = {"PORT": str(service.settings["PORT"])}
        assert await (await asyncio.create_subprocess_exec(sys.executable, *check, env=port)).wait() == 0
