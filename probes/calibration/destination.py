"""Where calibrated probes are written."""

import os

from actcache import UserError
from actcache.support import replace_file
from probes.core import SUFFIX, OutputFolder, Probe
from probes.core.outputs import new_file
from probes.core.probe import CALIBRATION_RECORD


class Destination:
    """A file for one probe, or a folder for a run. It is checked before the work starts."""

    def __init__(self, out: str | os.PathLike, probes: list[Probe], from_folder: bool, overwrite: bool) -> None:
        names_a_file = os.fspath(out).endswith(SUFFIX)
        if names_a_file and len(probes) > 1:
            raise UserError(f"There are {len(probes)} probes. Give a folder as --out, or name one probe's file.")
        self.folder = None
        if names_a_file or (len(probes) == 1 and not from_folder):
            self.file = new_file(out, overwrite)
            return
        self.folder = OutputFolder(out, CALIBRATION_RECORD)
        self.folder.check(map(_file_name, probes))
        if self.folder.record["files"] and not overwrite:
            raise UserError(f"{out} holds calibrated probes. Choose another --out, or pass --overwrite.")

    def write(self, probes: list[Probe]) -> None:
        if self.folder:
            self.folder.replace_all({_file_name(probe): probe.dump() for probe in probes})
        else:
            replace_file(self.file, probes[0].dump())


def _file_name(probe: Probe) -> str:
    """A probe that was loaded beside another run's has its folder in its name."""
    return probe.name.replace("/", "-") + SUFFIX
