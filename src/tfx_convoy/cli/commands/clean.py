"""`tfx-convoy clean` lists what is old, and deletes it if told to."""

import posixpath
from typing import Annotated

from rich import filesize
from typer import Argument, Option

from tfx_convoy.errors import InputError, require_extra
from tfx_convoy.storage import Store
from tfx_convoy.upkeep.rule import Rule, Spared, Waste

_METADATA = "metadata.db"


def clean(
    folder: Annotated[
        str, Argument(metavar="DIR", help="Holds run directories, caches or a pipeline's root.")
    ],
    *,
    older_than: Annotated[float, Option(metavar="DAYS", help="Anything newer stays.")] = 30,
    keep: Annotated[int, Option(help="So many of the newest runs stay, however old.")] = 3,
    yes: Annotated[bool, Option("--yes", help="Delete. Without it, only list.")] = False,
) -> None:
    """Free the space of old runs, artifacts and packed data. Served models are never touched."""
    rule = Rule(keep=keep, older_than=older_than)
    found = _judge(Store(folder), rule)
    waste = [each for each in found if isinstance(each, Waste)]
    print(f"Old means {rule}.")
    for each in found:
        if isinstance(each, Spared):
            print(f"  stays   {each.url}: {each.reason}")
    for each in waste:
        print(f"  old     {each.url}: {each.kind}, {filesize.decimal(each.size)}", flush=True)
    if not waste:
        print("There is nothing to free.")
    elif yes:
        print(f"Freed {filesize.decimal(sum(map(_free, waste)))}.")
    else:
        size = filesize.decimal(sum(each.size for each in waste))
        print(f"Nothing was deleted. Add --yes to free these {size}.")


def _judge(store: Store, rule: Rule) -> list[Waste | Spared]:
    from tfx_convoy.upkeep import runs

    if not store.is_folder(""):
        raise InputError(f"{store.root} is not a folder; give the one that holds the runs")
    sizes = {store.url(name): size for name, size in store.files("").items()}
    every = runs.find_runs(sizes)
    found = [*runs.judge_runs(every, sizes, rule), *runs.judge_caches(sizes, rule)]
    for file in (url for url in sizes if store.is_local and posixpath.basename(url) == _METADATA):
        require_extra("tfx", "ml_metadata", purpose=f"reading {file}")
        from tfx_convoy.upkeep import artifacts

        found += artifacts.judge_artifacts(file, every, sizes, rule)
    return found


def _free(waste: Waste) -> int:
    if waste.free():
        return waste.size
    print(f"  stays   {waste.url}: it has just come into use")
    return 0
