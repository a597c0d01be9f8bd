"""What `tfx-convoy judge` and the Judge component are asked to do."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from tfx_convoy.config.options import Name, Problem
from tfx_convoy.data.tables.options import CsvFormat, without_default_marks
from tfx_convoy.documents import Document, Settings
from tfx_convoy.errors import InputError
from tfx_convoy.gate.options import TOLERANCE
from tfx_convoy.serving.options import Server


class JudgeOptions(Settings, Document):
    migrations = (without_default_marks,)

    serving_dir: Name
    requests: Name
    label_key: Name | None = None
    labels: Name | None = None
    key: Name | None = None
    task: Problem | None = None
    tolerance: Annotated[float, Field(ge=0)] = TOLERANCE
    csv_format: CsvFormat = Field(default_factory=CsvFormat)
    apply: bool = False
    server: Server | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.labels and not self.key:
            raise InputError("labels are joined to the rows by a column; name it as the key")
        if self.server and not self.apply:
            raise InputError("the server is asked only when the verdict is applied; leave it out")
        if self.task and not (self.label_key or self.labels):
            raise InputError("a task is of use only with labels; give a label key, or labels")
        return self
