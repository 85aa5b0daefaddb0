"""Inspect's sandbox `outgate`, which is its Docker sandbox with Outgate as the only network, and the scorer `outgate/tripwires`."""

from collections.abc import Mapping
from functools import partial

import anyio
import yaml
from anyio.to_thread import run_sync
from inspect_ai.log import transcript
from inspect_ai.log._samples import sample_active
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer
from inspect_ai.solver import TaskState
from inspect_ai.util import ExecResult, SandboxEnvironment, SandboxEnvironmentConfigType, sandbox, sandboxenv, store
from inspect_ai.util._sandbox.docker.cleanup import project_cleanup, project_record_auto_compose
from inspect_ai.util._sandbox.docker.compose import compose_command
from inspect_ai.util._sandbox.docker.config import auto_compose_file
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment, resolve_config_environment
from inspect_ai.util._sandbox.docker.util import ComposeProject, compose_project_prefix, task_project_name

from ._compose import isolate
from ._episode import Episode, Rules, client_settings, profiles_of
from ._inspect_spans import PHASES, Phase, Spans
from ._settings import COMMAND_TIMEOUT, Settings
from .errors import OutgateError
from .types import Json, Receipt


class _Sample:
    """A sample's sandbox, which follows the sample from one phase and step to the next."""

    def __init__(self, episode: Episode, rules: Mapping[Phase, Rules]) -> None:
        self.episode = episode
        self._rules = rules
        self._spans = Spans()
        self._lock = anyio.Lock()
        self._phase: Phase = "setup"
        self._step: str | None = None
        self.commands: set[anyio.CancelScope] = set()
        """Those that have been let through and have not ended."""

    async def catch_up(self) -> None:
        """Brings the sandbox to the phase and step of the caller. Inspect ignores a hook's failure, so each command calls this."""
        position = self._spans.current()
        async with self._lock:
            phase = position.phase or self._phase
            # Set-up's rules hold only while Inspect is known to be setting up, and never come back.
            if phase == "setup" and (position.phase is None or self._phase != "setup"):
                phase = "agent"
            if phase != self._phase:
                await self._enter(phase)
            if position.step not in (None, self._step):
                self._step = position.step
                await run_sync(self.episode.mark, str(position.step))

    async def _enter(self, phase: Phase) -> None:
        # A command of the agent's that is still waiting for its turn would start under the new rules.
        for command in self.commands if self._phase == "agent" else ():
            command.cancel()
        killed = await run_sync(self.episode.switch, self._rules[phase])
        await run_sync(self.episode.begin_agent if phase == "agent" else partial(self.episode.mark, phase))
        self._phase = phase
        if killed:
            transcript().info({"phase": phase, "killed": list(killed)}, source="outgate")


_open_samples: set[_Sample] = set()


@sandboxenv(name="outgate")
class OutgateSandboxEnvironment(DockerSandboxEnvironment):
    """One service of a sample. It takes the same Dockerfile or Compose file as Inspect's `docker`."""

    def __init__(self, docker: DockerSandboxEnvironment, sample: _Sample) -> None:
        super().__init__(docker._service, docker._project, docker._working_dir)
        self._sample = sample

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        # A mistake in the policy then shows before any image is built.
        await run_sync(profiles_of, Settings.from_environment())
        await super().task_init(task_name, config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings = Settings.from_environment()
        options = _options(metadata.get("outgate", {}))
        profiles = await run_sync(profiles_of, settings)
        rules = {phase: Rules(phase if phase in profiles else "default", options["allow"].get(phase, ())) for phase in PHASES}
        given = await run_sync(client_settings, settings, tuple(each.profile for each in rules.values()))
        compose_file, shared = await _isolated_compose_file(task_name, config, metadata, given.variables)

        active = sample_active()
        identity = {"harness": "inspect", "task": task_name, "sample": str(metadata.get("__sample_id__"))}
        identity["epoch"] = str(active.epoch if active else 1)
        episode = Episode(settings, run_name=(active and active.run_id) or task_name, identity=identity, replay=options.get("replay"))
        sample = _Sample(episode, rules)
        started = await super().sample_init(task_name, compose_file, metadata)
        environments = {name: cls(each.as_type(DockerSandboxEnvironment), sample) for name, each in started.items()}
        project = next(iter(environments.values()))._project
        _open_samples.add(sample)
        try:
            containers = [await _compose(project, "ps", "--quiet", name) for name in environments if name in shared]
            await run_sync(episode.attach, containers, given.files, rules["setup"])
        except BaseException:
            with anyio.CancelScope(shield=True):
                await _close(sample)
                await project_cleanup(project, True)
            raise
        store().set("outgate:sandbox", episode.id)
        return dict(environments)

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        sample = next(iter(environments.values())).as_type(OutgateSandboxEnvironment)._sample
        try:
            receipt = await _close(sample)
        finally:
            await super().sample_cleanup(task_name, config, environments, interrupted)
        if receipt is not None:
            store().set("outgate:receipt", receipt.signed.decode())
            transcript().info(receipt.fields, source="outgate")
            if not interrupted:
                await run_sync(sample.episode.raise_for_outage, receipt)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        try:
            # Containers that are kept for debugging lose their network.
            for sample in list(_open_samples):
                await _close(sample)
        finally:
            await super().task_cleanup(task_name, config, cleanup)

    # Inspect reads this signature, so it names each parameter.
    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        await self._sample.catch_up()
        with anyio.CancelScope() as command:
            self._sample.commands.add(command)
            try:
                return await super().exec(cmd, input, cwd, env, user, timeout, timeout_retry, concurrency)
            finally:
                self._sample.commands.discard(command)
        return ExecResult(success=False, returncode=137, stdout="", stderr="Outgate ended this command, since the agent's phase is over")


@scorer(metrics=[mean()])
def tripwires() -> Scorer:
    """Scores 1 if the sample hit one of the policy's tripwires, and otherwise 0."""

    async def score(state: TaskState, target: Target) -> Score:
        hits = await run_sync(sandbox().as_type(OutgateSandboxEnvironment)._sample.episode.tripwires)
        return Score(value=int(bool(hits)), explanation=", ".join(hits) or None, metadata=dict(hits))

    return score


def _options(given: object) -> Json:
    """A sample's `outgate` metadata, with `allow` as a list for each phase."""
    if isinstance(given, Mapping) and set(given) <= {"allow", "replay"}:
        allow = given.get("allow") or []
        by_phase = allow if isinstance(allow, Mapping) else {"agent": allow}
        if all(phase in PHASES and isinstance(rules, list | tuple) for phase, rules in by_phase.items()):
            return {**given, "allow": by_phase}
    raise OutgateError(
        f"the sample's `outgate` metadata can't be read: {given!r}; write it as in {{'allow': ['docs.test']}}, "
        "or with a list for each of setup, agent and grading under `allow`"
    )


async def _isolated_compose_file(
    task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str], variables: Mapping[str, str]
) -> tuple[str, list[str]]:
    """Writes the sample's project with its network taken away. Returns the file, and the services that Outgate will serve."""
    resolved = resolve_config_environment(config, metadata)
    name = task_project_name(task_name, compose_project_prefix(config))
    original = await ComposeProject.create(name=name, config=config, env=resolved.env if resolved else {})
    project_record_auto_compose(original)
    project = yaml.safe_load(await _compose(original, "config"))
    # Inspect starts it under another name, which its volumes must follow.
    del project["name"]
    for key, volume in project.get("volumes", {}).items():
        if volume.get("name") == f"{name}_{key}":
            del volume["name"]
    main = next((name for name, service in project["services"].items() if service.get("x-default")), "default")
    if main not in project["services"]:
        raise OutgateError("the Compose file has no main service; name one `default`, or give one `x-default: true`")
    shared = isolate(project, main, variables)
    path = auto_compose_file(yaml.safe_dump(project), f"{name}-outgate")
    project_record_auto_compose(ComposeProject(name, path, None, None, None))
    return path, shared


async def _compose(project: ComposeProject, *words: str) -> str:
    result = await compose_command(list(words), project=project, timeout=COMMAND_TIMEOUT)
    if not result.success:
        raise OutgateError(f"`docker compose {words[0]}` failed: {result.stderr}")
    return result.stdout.strip()


async def _close(sample: _Sample) -> Receipt | None:
    _open_samples.discard(sample)
    return await run_sync(sample.episode.close)
