"""What can be checked of docker/ without a Docker engine."""

import os
import subprocess
import sys
from pathlib import Path

import yaml

from whyphi.service.settings import Settings

DOCKER = Path(__file__).parents[2] / "docker"
COMPOSE = yaml.safe_load((DOCKER / "compose.yaml").read_text())
SERVICES = COMPOSE["services"]


def test_only_the_api_is_published_and_no_secret_has_a_default():
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["api"]
    variables = SERVICES["api"]["environment"] | SERVICES["postgres"]["environment"]
    secrets = [value for name, value in variables.items() if name.endswith(("KEY", "URL", "WORD"))]
    assert len(secrets) == 4
    assert all(":?" in value for value in secrets)


def test_the_compose_file_names_real_settings():
    assert set(SERVICES["api"]["environment"]) <= {
        f"WHYPHI_{n}".upper() for n in Settings.model_fields
    }


def test_workers_can_reach_remote_models_and_the_scheduler_stays_closed_off():
    def has_a_way_out(service):
        networks = [COMPOSE["networks"][name] for name in SERVICES[service]["networks"]]
        return not all(network.get("internal") for network in networks)

    assert [name for name in SERVICES if has_a_way_out(name)] == ["api", "worker"]
    assert "store" not in SERVICES["worker"]["networks"]
    assert "WHYPHI_REMOTE_HOSTS" in SERVICES["api"]["environment"]


def test_the_data_directory_outlives_its_container():
    volume, path = SERVICES["api"]["volumes"][0].split(":")
    assert volume in COMPOSE["volumes"]
    assert f"WHYPHI_DATA_DIR={path} " in (DOCKER / "Dockerfile").read_text()


def test_the_health_check_passes_on_a_ready_server(any_server):
    environment = {**os.environ, "WHYPHI_PORT": str(any_server.port)}
    subprocess.run([sys.executable, DOCKER / "healthcheck.py"], env=environment, check=True)
