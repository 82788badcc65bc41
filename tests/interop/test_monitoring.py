"""The gateway's metrics, the dashboard and the alert rules, in the real Prometheus."""

import json
import re

import httpx
import pytest

from support import reference_servers
from support.deployment import DEPLOY
from support.gateway import SEATS, Gateway
from support.mcp_client import McpClient, refusal_of
from support.oidc_provider import OidcProvider
from support.process import PATIENCE, free_port, wait_until
from support.prometheus import Prometheus, promtool
from support.stdio_route import stdio_route

ALERTS = DEPLOY / "monitoring/alerts.yaml"
DASHBOARD = DEPLOY / "monitoring/dashboard.json"

#: For each alert, series and their values minute by minute: in good health, and in trouble.
CASES = {
    "SeatgateDown": {"open_connections{}": ("0x30", "0x5 stale")},
    "SeatgateServerErrors": {
        'requests_total{status="2xx"}': ("0+100x30", "0+100x30"),
        'requests_total{status="5xx"}': ("0+1x30", "0+10x30"),
    },
    "SeatgateSourceNotReady": {"source_ready{}": ("1x27 0 0 0", "0x30")},
    "SeatgateProviderFailing": {
        "provider_calls_total{}": ("0+10x30", "0+10x30"),
        "provider_failures_total{}": ("0+1x30", "0+9x30"),
    },
    "SeatgateTokensRefused": {
        "requests_total{}": ("0+100x30", "0+100x30"),
        'refusals_total{reason="missing-token"}': ("0+50x30", "0x30"),
        'refusals_total{reason="wrong-audience"}': ("0+1x30", "0+50x30"),
    },
    "SeatgateCallsDenied": {
        'rule_decisions_total{verdict="allow"}': ("0+10x30", "0+10x30"),
        'rule_decisions_total{verdict="report"}': ("0+90x30", "0x30"),
        'rule_decisions_total{verdict="deny"}': ("0+5x30", "0+90x30"),
    },
    "SeatgateReloadFailed": {"config_last_reload_successful{}": ("1x30", "0x30")},
    "SeatgateSeatGenerationsDiffer": {
        'seat_generation{instance="a"}': ("1x10 2x20", "1x10 2x20"),
        'seat_generation{instance="b"}': ("1x12 2x18", "1x30"),
    },
    "SeatgateAuditLinesLost": {"audit_lines_lost_total{}": ("3x30", "0x25 3x5")},
    "SeatgateToolsChanged": {"tool_changes{}": ("2x10 0x20", "0x25 2x5")},
    "SeatgateServersCrashing": {
        'process_stops_total{cause="idle"}': ("0+10x30", "0x30"),
        'process_stops_total{cause="crashed"}': ("0x25 1x5", "0+2x30"),
    },
    "SeatgateServersOutOfMemory": {
        'process_stops_total{cause="memory-limit"}': ("0+10x30", "0x30"),
        'process_stops_total{cause="out-of-memory"}': ("3x30", "0x25 1x5"),
    },
}

RULES = """
[[route.rule]]
effect = "allow"

[[route.rule]]
effect = "deny"
tools = ["drop"]
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory, whoami_server):
    """A gateway with two sources: its admin address, and a function that sends it traffic."""
    directory = tmp_path_factory.mktemp("monitoring")
    admin = f"127.0.0.1:{free_port()}"
    with OidcProvider(directory / "provider") as provider:
        gateway = Gateway(directory / "gateway")
        top = f'admin_listen = "{admin}"\nshared_names = true'
        stdio = stdio_route(reference_servers.command("memory"), path="/stdio", per="session")
        gateway.configure(top, whoami_server.route(), RULES, stdio, SEATS, provider.source())
        seat = gateway.mint("alice")
        url = f"{gateway.url}/mcp"

        def traffic():
            for token in [seat["alice"], provider.token(url)]:
                client = McpClient(url, token).connect()
                client.request("tools/list")
                client.data("whoami")
                assert refusal_of(client.try_call("drop"))[1] == "denied-by-policy"
            assert refusal_of(McpClient(url).initialize()) == (401, "missing-token")
            McpClient(f"{gateway.url}/stdio", seat["alice"]).connect().delete()

        with gateway:
            traffic()
            yield admin, traffic


@pytest.fixture
def scrape(watched):
    return httpx.get(f"http://{watched[0]}/metrics", timeout=PATIENCE, trust_env=False).text


def test_promtool_accepts_the_metrics_and_the_rules(scrape, tmp_path):
    assert "seatgate_requests_total{" in scrape
    promtool(tmp_path, "check", "metrics", stdin=scrape)
    assert f"{len(CASES)} rules found" in promtool(tmp_path, "check", "rules", ALERTS).stdout


@pytest.mark.parametrize("file", [ALERTS, DASHBOARD], ids=lambda file: file.name)
def test_every_metric_that_is_named_exists(scrape, file):
    named = set(re.findall(r"seatgate_\w+", file.read_text()))
    assert named
    assert named <= set(re.findall(r"^seatgate_\w+", scrape, re.MULTILINE))


def test_every_reason_that_an_alert_names_is_counted_from_zero(scrape):
    (reasons,) = re.findall(r'reason=~"(.*?)"', ALERTS.read_text())
    for reason in reasons.split("|"):
        assert f'seatgate_refusals_total{{route="/mcp",reason="{reason}"}} 0\n' in scrape


def test_every_panel_of_the_dashboard_has_data_for_its_legend(watched, tmp_path):
    admin, traffic = watched
    variables = {"$job": "gateway", "$route": "/.*", "$__rate_interval": "5m", "$__range": "1h"}
    panels = json.loads(DASHBOARD.read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    assert len(targets) >= len(panels) > 0

    def empty(prometheus):
        traffic()
        for target in targets:
            query = re.sub(r"\$\w+", lambda name: variables[name[0]], target["expr"])
            legend = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
            series = prometheus.query(query)
            if not any(s["value"][1] != "NaN" and legend <= s["metric"].keys() for s in series):
                print("no data yet:", query)
                return True
        return False

    with Prometheus(tmp_path, admin) as prometheus:
        wait_until(lambda: prometheus.query("up == 1"), "the first scrape")
        wait_until(lambda: not empty(prometheus), "data in every panel")


def test_each_alert_fires_in_its_own_trouble_and_not_in_good_health(tmp_path):
    def case(name, alert, column, firing):
        series = [
            {"series": f"seatgate_{metric}", "values": "0x30" if column is None else values[column]}
            for metric, values in CASES[alert].items()
        ]
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "30m",
            "exp_samples": [{"labels": f'{{alertname="{each}"}}', "value": 1} for each in firing],
        }
        return {"name": name, "interval": "1m", "input_series": series, "promql_expr_test": [check]}

    tests = [case(f"{alert} in health", alert, 0, []) for alert in CASES]
    tests += [case(f"{alert} in trouble", alert, 1, [alert]) for alert in CASES]
    tests += [
        case(f"{alert} with counters at zero", alert, None, [])
        for alert, series in CASES.items()
        if all("_total{" in metric for metric in series)
    ]
    file = tmp_path / "cases.json"
    file.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    assert "SUCCESS" in promtool(tmp_path, "test", "rules", file).stdout
