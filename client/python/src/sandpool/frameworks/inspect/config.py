"""What the sandboxes of an Inspect task start from."""

from __future__ import annotations

import os
from typing import Self

from pydantic import BaseModel, model_validator

from ...options import Recipe, Terms
from .._templates import build_network, template_name

#: Inspect sets no limit on how long a sample waits for a sandbox, or on how long it then takes.
_WAIT = 3600


class SandpoolConfig(BaseModel, frozen=True, extra="forbid"):
    """The fields mean what they do for `Sandbox` and `Client.build_template`. Sizes are bytes."""

    template: str | None = None
    image: str | None = None
    dockerfile: str | None = None
    context: str | None = None
    build_network: list[str] | None = None
    network: list[str] | None = None
    secrets: list[str] | None = None
    vcpus: int | None = None
    memory: int | None = None
    disk: int | None = None
    user: str | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    #: It is started in the background, before the sample.
    command: list[str] | None = None
    ttl: float = 24 * 3600

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if len(given := [name for name in ("template", "image", "dockerfile") if getattr(self, name)]) > 1:
            raise ValueError(f"a sandbox starts from one source; give only one of {' and '.join(given)}")
        if not self.dockerfile and (self.context or self.build_network):
            raise ValueError("`context` and `build_network` belong to a Dockerfile; give `dockerfile` too")
        if self.cwd and not self.cwd.startswith("/"):
            raise ValueError(f"the working folder is {self.cwd!r}; give an absolute path")
        return self

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets, and pydantic cannot hash a list."""
        return hash((self.template, self.image, self.dockerfile))


def recipe_of(config: SandpoolConfig) -> Recipe | None:
    if not config.dockerfile:
        return None
    if not os.path.exists(config.dockerfile):  # Inspect would log a FileNotFoundError without its path
        raise ValueError(f"there is no Dockerfile at {os.path.abspath(config.dockerfile)}; give its absolute path")
    recipe = Recipe(dockerfile=config.dockerfile, build_network=build_network(config.build_network), warm=0)
    if config.context:
        recipe["context"] = config.context
    # The steps get the task's size too, as a compiler may need it.
    if config.vcpus:
        recipe["vcpus"] = config.vcpus
    if config.memory:
        recipe["memory"] = config.memory
    if config.disk:
        recipe["disk"] = config.disk
    return recipe


def built_template_of(config: SandpoolConfig) -> str:
    """It goes by the paths, so that an edited Dockerfile replaces its template and leaves none behind."""
    paths = [path and os.path.abspath(path) for path in (config.dockerfile, config.context)]
    return template_name("inspect", [*paths, config.vcpus, config.memory, config.disk])


def terms_of(config: SandpoolConfig) -> Terms:
    return Terms(
        image=config.image,
        network=config.network,
        secrets=config.secrets,
        vcpus=config.vcpus,
        memory=config.memory,
        disk=config.disk,
        user=config.user,
        cwd=config.cwd,
        env=config.env,
        ttl=config.ttl,
        wait=_WAIT,
    )
