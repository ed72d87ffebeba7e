"""The folder of a tuned draft. People share it, so it gets no prompts and no answers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from mixfleet.common.errors import InputError
from mixfleet.common.outputs import (
    Inputs,
    OutputFile,
    real_path,
    require_writable,
    same_file,
    writing,
)

MARKER_FILE = "mixfleet-tuning.json"
_SCRATCH = ".mixfleet-"  # begins the name of an unfinished draft, which a killed run leaves behind
_EARLIER_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class DraftFolder:
    """Where a tuned draft goes. With `force`, the folder may hold anything beforehand."""

    path: Path
    force: bool = False

    def check(self, inputs: Inputs | None = None, held_out: OutputFile | None = None) -> None:
        """Raise InputError unless it is new, empty or an earlier tuned draft, and can be written.

        `force` gives up an input only if that is the tuned draft itself, to be tuned further.
        """
        folder = real_path(self.path)
        if held_out and real_path(held_out.path).is_relative_to(folder):
            raise InputError(
                f"{held_out.path} would put your prompts in {self.path}, which may be shared. "
                "Name a file outside it."
            )
        with writing(self.path):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{self.path} already exists, and is not a folder.")
            require_writable(next(each for each in (folder, *folder.parents) if each.exists()))
            is_ours = (folder / MARKER_FILE).is_file()
            held = folder.iterdir() if folder.is_dir() else ()
            is_taken = not is_ours and any(not each.name.startswith(_SCRATCH) for each in held)
        for name, source in (inputs or {}).items():
            if not source or not real_path(source).is_relative_to(folder):
                continue
            is_tuned_further = is_ours and same_file(source, folder)
            if not (is_tuned_further and self.force):
                remedy = ", or add --force" if is_tuned_further else ""
                raise InputError(
                    f"{self.path} already exists, and holds {name}, {source}. "
                    f"Name another folder with -o{remedy}."
                )
        if is_taken and not self.force:
            raise InputError(
                f"{self.path} already exists, and is not a tuned draft. "
                "Name another folder with -o, or write into this one with --force."
            )

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """Yield a place for the checkpoint, whose files move to the folder only if all goes well.

        They replace any earlier weights. Other files, such as a model card, stay.
        """
        folder = real_path(self.path)
        with writing(self.path):
            folder.parent.mkdir(parents=True, exist_ok=True)
            beside = folder if folder.is_dir() else folder.parent  # it may be a mount point
            with TemporaryDirectory(prefix=_SCRATCH, dir=beside) as scratch:
                unfinished = Path(scratch, "draft")  # the scratch folder itself is private
                unfinished.mkdir()
                yield unfinished
                marker = json.dumps({"written_by": "mixfleet tune-draft"})
                (unfinished / MARKER_FILE).write_text(f"{marker}\n", encoding="utf-8")
                if beside == folder:
                    _move_files(unfinished, folder)
                else:
                    unfinished.rename(folder)


def _move_files(checkpoint: Path, folder: Path) -> None:
    """Move a checkpoint into a folder, and remove what would be left of an earlier one."""
    stale = {file for pattern in _EARLIER_FILES for file in folder.glob(pattern)}
    for file in [*checkpoint.iterdir()]:
        stale.discard(file.replace(folder / file.name))
    for file in stale:
        file.unlink(missing_ok=True)
