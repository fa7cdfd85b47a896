"""Takes the main project's metadata, less its requirement on onnxruntime."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class WithoutRuntime(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        main = Path(self.root, "../../pyproject.toml").read_text("utf-8")
        project = tomllib.loads(main)["project"]
        for key in ("description", "requires-python", "optional-dependencies"):
            metadata[key] = project[key]
        wanted = project["dependencies"]
        metadata["dependencies"] = [x for x in wanted if not x.startswith("onnxruntime")]
