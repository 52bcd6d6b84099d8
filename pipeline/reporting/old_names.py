"""Keeps the first release's `pipeline.reporting.NAME` imports working. Nothing here uses them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "comparison": "compare.verdicts",
    "comparison_report": "compare.report",
    "terminal": "render.terminal",
    "tracking": "mlflow.publishing",
    "tracking_store": "mlflow.store",
}


class OldNames:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        if package != __package__ or module not in MOVED:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new_name = MOVED[module.__name__.rpartition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{__package__}.{new_name}")
