"""All that a task is told about its component. It is stored in the compiled pipeline.

Its artifact classes, settings and code are in the task's arguments, where the cache sees them.
"""

import base64
import json
import zlib
from typing import Literal

from pydantic import Field, JsonValue

from tfx_convoy.config.module_sources import ModuleSources
from tfx_convoy.documents import Document, unchanged
from tfx_convoy.errors import InputError

FOUND = "convoy_looked"
"""It is the parameter in which a component's look at the world reaches its work."""
HAS_NEWS = "has_news"

_LONGEST_ARGUMENT = 100_000  # Linux allows 131,072 bytes


class RemoteStep(Document):
    migrations = (unchanged,)  # 2 keeps a record of the run

    component: str
    action: Literal["work", "look", "check news", "end the night"]
    class_path: str
    """It is the executor's, or the driver's in a task that only looks."""
    properties: dict[str, JsonValue]
    """They are the constant ones. Runtime parameters come from the orchestrator."""
    integers: list[str] = Field(default_factory=list)
    """They are the parameters that must not stay floats."""
    types: dict[str, str] = Field(default_factory=dict)
    """It has each artifact's class, which Kubeflow would not pass on."""
    views: list[str] = Field(default_factory=list)
    beam_args: list[str] = Field(default_factory=list)
    uses_urls: bool = False
    """A remote Beam runner or a service cannot see the task's own copies of the artifacts."""
    module: str | None = None
    nights_root: str | None = None
    """It is where the run's record is, if it has one."""
    pipeline: str = ""
    is_last: bool = False
    """No component waits for this one."""
    fails_on_refusal: bool = False

    def as_argument(self) -> str:
        """Kubeflow and Argo replace {{…}} in arguments, and Kubernetes $(…)."""
        text = json.dumps(self.model_dump(mode="json"))
        text = text.replace("{{", r"\u007b\u007b").replace("$", r"\u0024")
        if len(text) > _LONGEST_ARGUMENT:
            raise InputError(
                f"the code and settings of {self.component} take {len(text):,} bytes, and a task "
                f"has room for {_LONGEST_ARGUMENT:,}; install most of the code in the image"
            )
        return text


def packed(sources: ModuleSources) -> str:
    """Leave out its folder, which would only keep the cache from a colleague's run."""
    text = sources.model_copy(update={"folder": ""}).model_dump_json()
    return base64.b64encode(zlib.compress(text.encode(), 9)).decode()


def unpacked(text: str) -> ModuleSources:
    return ModuleSources.model_validate_json(zlib.decompress(base64.b64decode(text)))
