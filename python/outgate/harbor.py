"""Harbor's Docker environment with Outgate as the only network: `harbor run --env outgate.harbor:OutgateEnvironment`."""

import tempfile
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from anyio.to_thread import run_sync
from harbor.environments.base import ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.environments.docker.docker import DockerEnvironment, DockerOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy

from ._compose import isolate
from ._episode import Episode, Rules, client_settings, profiles_of
from ._settings import Settings

_MAIN = "main"


class OutgateOptions(DockerOptions):
    """What `--ek` may set."""

    profile: str = "default"


class OutgateEnvironment(DockerEnvironment):
    """One trial's containers. Each network policy of the task becomes the sandbox's own rules, within the policy's `may_allow`."""

    options_model = OutgateOptions
    options: OutgateOptions

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._isolated: tempfile.TemporaryDirectory[str] | None = None
        self._is_agent_due = False
        super().__init__(*arguments, **options)
        self._settings = Settings.from_environment()
        # A separate verifier has an environment of its own.
        self._is_verifier = not self.session_id.endswith("__env")
        role = "verifier" + self.session_id.partition("__verifier")[2] if self._is_verifier else "agent"
        identity = {"harness": "harbor", "task": self.environment_name, "environment": role}
        self._episode = Episode(self._settings, run_name=self.trial_paths.trial_dir.resolve().parent.name, identity=identity)

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        profiles_of(Settings.from_environment())

    @staticmethod
    def _requires_egress_control(*, startup_network_policy: NetworkPolicy, phase_network_policies: Sequence[NetworkPolicy]) -> bool:
        """Harbor's own sidecar is never started."""
        return False

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        given = ["disable_internet", "network_allowlist", "network_allowlist_hostnames", "network_allowlist_wildcard_hostnames"]
        changes = dict.fromkeys([*given, "dynamic_network_policy"], True) | {"stream": False, "windows": False}
        return super().capabilities.model_copy(update=changes)

    @property
    def _docker_compose_paths(self) -> list[Path]:
        return [Path(self._isolated.name, "compose.yaml")] if self._isolated else super()._docker_compose_paths

    async def _run_docker_compose_command(self, command: list[str], *arguments: Any, **options: Any) -> ExecResult:
        """Harbor writes its Compose files inside `start`, so its `up` is the first moment at which the project can be rewritten."""
        compose = super()._run_docker_compose_command
        if command[0] != "up" or self._isolated:
            return await compose(command, *arguments, **options)
        given = await run_sync(client_settings, self._settings, (self.options.profile,))
        folder = tempfile.TemporaryDirectory(prefix="outgate-")
        file = Path(folder.name, "compose.yaml")
        await compose(["config", "--output", str(file)])
        project = yaml.safe_load(file.read_bytes())
        shared = isolate(project, _MAIN, given.variables)
        file.write_text(yaml.safe_dump(project))
        self._isolated = folder

        result = await compose(command, *arguments, **options)
        containers = []
        for name in sorted(shared, key=lambda name: name != _MAIN):
            # Compose's warnings come first in this output.
            containers += ((await compose(["ps", "--all", "--quiet", name])).stdout or "").split()[-1:]
        await run_sync(self._episode.attach, containers, given.files, self._rules(self.network_policy))
        return result

    def _rules(self, policy: NetworkPolicy) -> Rules:
        if policy.network_mode == NetworkMode.PUBLIC:
            return Rules(self.options.profile, ["*"])
        return Rules(self.options.profile, list(policy.allowed_hosts), only_allowed=True)

    @contextmanager
    def with_default_user(self, user: str | int | None) -> Generator[None, None, None]:
        """Harbor first calls this to install the agent, after the task's own start and health check."""
        self._is_agent_due = True
        with super().with_default_user(user):
            yield

    async def exec(self, *arguments: Any, **options: Any) -> ExecResult:
        if self._is_agent_due:
            await run_sync(self._episode.begin_agent)
        result = await super().exec(*arguments, **options)
        # Harbor ignores an error from a separate verifier's `stop`.
        if self._is_verifier:
            await run_sync(self._episode.raise_for_outage)
        return result

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        killed = await run_sync(lambda: self._episode.switch(self._rules(network_policy), trusts_setup=False))
        if killed:
            self.logger.info("Outgate killed the agent's processes before it widened the network: %r", killed)

    async def stop(self, delete: bool) -> None:
        try:
            receipt = await run_sync(self._episode.close)
        finally:
            await super().stop(delete)
            if self._isolated:
                self._isolated.cleanup()
                self._isolated = None
        if receipt is not None:
            folder = self.trial_paths.trial_dir / "outgate"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._episode.id}.json").write_bytes(receipt.signed)
            await run_sync(self._episode.raise_for_outage, receipt)
