"""`tidemill export`: what it prints. Only the result goes to standard output."""

import json
from pathlib import Path

from tidemill.run.export.export import export
from tidemill.run.monitor.display import Display


def show_export(name: str, folder: Path, *, best: bool, as_adapter: bool, dtype: str | None, as_json: bool) -> None:
    result = export(name, folder, Display(stderr=True), best=best, as_adapter=as_adapter, dtype=dtype)
    if as_json:
        print(json.dumps(result))
        return
    what, size = "adapter" if as_adapter else "model", f"{result['bytes'] / 1e6:,.0f} MB in {result['dtype']}"
    Display().say(f"The {what} of step {result['step']} is in {folder}: {size}, with a model card in README.md.")
